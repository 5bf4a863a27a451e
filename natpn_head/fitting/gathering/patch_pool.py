"""The patches that a fit holds: all of them at first, and past a limit, a share of each picture's.

That share has the picture's worst patches, by which it is scored when it is held out.
"""

from dataclasses import replace

import torch
from torch import Generator, Tensor

from natpn_head.data.rows import Patches, Table, at_most
from natpn_head.density.latent_map import principal_axes
from natpn_head.density.patch_memory import PatchMemory, farthest_points
from natpn_head.fitting.gathering.sample import FIT_CAPACITY, Sample, priorities_of, ranks_within

# In bfloat16 numbers: 256 MB while reading, and 64 MB to keep for `update`.
MAX_HELD, MAX_KEPT = 2**27, 2**25
# Past the number of pictures that leaves each so many patches, a random sample of them is used.
PATCHES_PER_PICTURE = 32
# A memory has a patch for every so many that were read, within these bounds.
PATCHES_PER_POINT, FEWEST_POINTS, MOST_POINTS = 12, 4096, 8192
# And no more float32 numbers than this, 32 MB.
MAX_IN_MEMORY = 2**23
# Leading directions in which neighbours are sought, and in which the memory is spread out.
SEARCHED_AXES, SPREAD_AXES = 128, 64
MAX_AXES_ROWS, ROWS_AT_ONCE = 8192, 8192


class Memories:
    """Makes memories of one size from different subsets of the same patches."""

    def __init__(self, vectors: Tensor, device: torch.device) -> None:
        self._vectors, self._device = vectors, device
        some = vectors[at_most(len(vectors), MAX_AXES_ROWS)].to(device, torch.float32)
        self._centre, self.variance = some.mean(0), float(some.var(0, correction=0).sum())
        axes = principal_axes((some - self._centre).T @ (some - self._centre))[1].to(some)
        self._axes = axes.flip(1)[:, :SEARCHED_AXES].contiguous()
        centred = (x.to(some) - self._centre for x in vectors.split(ROWS_AT_ONCE))
        self._sketches = torch.cat([x @ self._axes[:, :SPREAD_AXES] for x in centred])
        self._size = min(max(len(vectors) // PATCHES_PER_POINT, FEWEST_POINTS), MOST_POINTS)
        self._size = min(self._size, MAX_IN_MEMORY // vectors.shape[1])

    def of(self, mask: Tensor) -> tuple[PatchMemory, Tensor]:
        """The memory of the patches in the mask, and the indices of those that it holds."""
        rows = mask.nonzero()[:, 0]
        rows = rows[farthest_points(self._sketches[rows], self._size)]
        points = self._vectors[rows].to(self._device, torch.float32)
        return PatchMemory(points, self._centre, self._axes), rows

    def distances(self, memory: PatchMemory, mask: Tensor) -> Tensor:
        """How far each patch in the mask is from the memory, on the CPU."""
        parts = mask.nonzero()[:, 0].split(ROWS_AT_ONCE)
        return torch.cat(
            [memory.forward(self._vectors[rows].to(self._device)).cpu() for rows in parts]
        )


def condensed(patches: Patches, distances: Tensor, members: Tensor) -> Patches:
    """Thins patches to what may be kept.

    It keeps a memory's `members`, and of each picture its farthest patches and as many at random.
    """
    room = MAX_KEPT // patches.vectors.shape[1]
    if len(patches) <= room:
        return patches
    pictures = patches.keys.unique(return_inverse=True)[1]
    quota = max((room - len(members)) // (int(pictures.max()) + 1), PATCHES_PER_PICTURE // 2)
    is_far = ranks_from_farthest(pictures, distances) < quota // 2
    chances = torch.rand(len(patches), generator=Generator().manual_seed(0), dtype=torch.float64)
    kept = ranks_within(pictures, chances * ~is_far) < quota
    return patches.take(kept.index_fill(0, members, True))


def ranks_from_farthest(pictures: Tensor, distances: Tensor) -> Tensor:
    """Ranks each picture's patches by falling distance. `pictures` numbers their owners from 0."""
    return ranks_within(pictures, 1 / (2 + (distances.double() / distances.nanmean()).nan_to_num()))


def most_pictures(width: int) -> int:
    """How many pictures' patches of this width can be kept."""
    return max(MAX_KEPT // (width * PATCHES_PER_PICTURE), 200)


def with_patches_of_every_row(sample: Sample) -> Sample:
    """The sample, cut down to the pictures that have patches and to those pictures' patches."""
    if (patches := sample.patches) is None:
        return sample
    lacks = ~torch.isin(sample.table.keys, patches.keys)
    most = min(most_pictures(patches.vectors.shape[1]), int((~lacks).sum()))
    if not most:
        raise ValueError("No picture with remembered patches is left. Fit again.")
    sample = sample.thinned((most, FIT_CAPACITY[1]), (priorities_of(sample.table) + lacks) / 2)[0]
    is_wanted = torch.isin(patches.keys, sample.table.keys)
    return sample if is_wanted.all() else replace(sample, patches=patches.take(is_wanted))


class PatchPool:
    """Takes pictures' patches as they stream in, and never holds much more than `MAX_HELD`."""

    def __init__(self) -> None:
        self._parts: list[Patches] = []
        # By a picture's key: its priority in the sample, and its group.
        self._pictures: dict[int, tuple[float, int]] = {}
        self._cutoff, self._numbers = 1.0, 0

    def add(self, patches: Tensor, table: Table) -> None:
        """Takes the (B, h, w, P) patches of the B pictures in `table`."""
        own = zip(
            table.keys.tolist(), priorities_of(table).tolist(), table.groups.tolist(), strict=True
        )
        for picture, (key, priority, group) in zip(patches, own, strict=True):
            if key in self._pictures or priority > self._cutoff:
                continue
            self._pictures[key] = priority, group
            vectors = picture.flatten(0, 1).to("cpu", torch.bfloat16)
            self._parts.append(Patches(vectors=vectors, keys=torch.full((len(vectors),), key)))
            self._numbers += vectors.numel()
            if self._numbers > MAX_HELD:
                self._condense(patches.device)

    def finish(self) -> Patches | None:
        return Patches.join(self._parts) if self._parts else None

    def _condense(self, device: torch.device) -> None:
        """Thins the patches held so far. Each half of the groups is measured against the other's memory."""
        patches, self._parts = Patches.join(self._parts), []
        ranked = sorted(self._pictures.items(), key=lambda pair: pair[1][0])
        if len(ranked) > (most := most_pictures(patches.vectors.shape[1])):
            self._pictures, self._cutoff = dict(ranked[:most]), ranked[most - 1][1][0]
            patches = patches.take(torch.isin(patches.keys, torch.tensor(list(self._pictures))))
        groups = torch.tensor([group for _, group in self._pictures.values()])
        keys, groups = torch.tensor(list(self._pictures)), groups.unique(return_inverse=True)[1]
        halves = groups % 2 if groups.any() else torch.arange(len(keys)) % 2
        is_first = torch.isin(patches.keys, keys[halves == 0])
        if len(keys) > 1:
            memories = Memories(patches.vectors, device)
            distances = torch.empty(len(patches))
            members = []
            for half in (is_first, ~is_first):
                memory, rows = memories.of(half)
                distances[~half] = memories.distances(memory, ~half)
                members.append(rows)
            patches = condensed(patches, distances, torch.cat(members))
        self._parts, self._numbers = [patches], patches.vectors.numel()
