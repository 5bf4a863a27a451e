"""The saved format: JSON settings and safetensors files. docs/format.md describes it."""
