"""Which characters make up words, in any script. These are patterns for the `regex` library."""

# Combining marks are part of a word, as the vowel signs of Hindi are, and so are joiners.
WORD_CHARACTER = r"[\p{L}\p{M}\p{N}\p{Join_Control}]"
# A letter of Chinese, Japanese, Thai and other scripts that put no spaces between words.
UNSPACED_LETTER = r"(?:(?=\p{L})[\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{lb=SA}])"
