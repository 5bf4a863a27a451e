"""The keywords of `discover`, in scripts with combining marks and without spaces."""

import unicodedata

import pytest
from samples import QUIET, TOPICS, sentences, text_model, tokenizer

import natpn_head as natpn

pytestmark = pytest.mark.filterwarnings("ignore:Only")
# A word, and four texts that share nothing else.
CASES = {
    "Hindi": ("बीमा", ["मेरा {} कहाँ", "नया {} दीजिए", "{} रद्द करें", "सस्ता {}"]),
    "Tamil": ("வீடு", ["என் {}", "புதிய {}", "{} எங்கே", "{} வேண்டும்"]),
    "Arabic": ("قَرْض", ["أريد {}", "{} جديد", "هل {}", "{} صغير"]),
    "Chinese": ("汽车保险", ["我要买{}", "{}多少钱", "取消{}吧", "关于{}的问题"]),
    "Japanese": ("パスワード", ["{}を忘れた", "新しい{}です", "{}が違う", "私の{}"]),
    "Thai": ("สินเชื่อ", ["ขอ{}บ้าน", "{}รถ", "ปิด{}แล้ว", "มี{}ไหม"]),
    "Latin in Chinese": ("wifi", ["我的{}坏了", "{}很慢", "连接{}失败", "没有{}"]),
    "accents": ("résumé", ["{} one", unicodedata.normalize("NFD", "résumé two"), "{} 3", "{} 4"]),
}


@pytest.fixture(scope="module")
def model():
    """Reads only the words that it knows, so that a group does not depend on the script."""
    known = tokenizer().get_vocab()

    def ids(text):
        return [known[word] for word in text.split() if word in known]

    return natpn.attach(text_model(), processor=ids).fit(*sentences(150), **QUIET)


@pytest.mark.parametrize("script", CASES)
def test_the_word_that_a_group_shares_is_a_keyword_whole(script, model):
    word, frames = CASES[script]
    new = [
        f"{frames[row % 4].format(word)} {text}"
        for row, text in enumerate(sentences(40, ["space"])[0])
    ]
    keywords = model.discover(sentences(90, seed=1)[0] + new, **QUIET)[0].keywords
    assert {*keywords} - {*TOPICS["space"]} == {word}
