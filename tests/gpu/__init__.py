"""The GPU back end, checked without a GPU: compiled by NVRTC, and run on an emulator."""
