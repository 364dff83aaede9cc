"""The accuracy of Needle's calls against unconstrained decoding. See docs/accuracy.md."""
