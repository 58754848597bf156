"""Builds Wordle's word lists from SCOWL 2020.12.07, as Debian's `scowl` package ships it.

    apt-get download scowl && dpkg-deb -x scowl_*.deb /tmp/scowl
    python scripts/build_word_lists.py /tmp/scowl

The output depends on the package alone. A changed list changes the tasks that a seed picks.
"""

import argparse
import codecs
import re
from pathlib import Path

OUT = Path(__file__).parents[1] / "environments" / "wordle" / "words"
LENGTHS = range(3, 9)
GUESS_SIZE = 80  # SCOWL's "huge": it takes in the word-game lists
TARGET_SIZE = 40  # words that most speakers know

# Slurs, profanity and sexual terms, as patterns for a whole word, in ROT13. They stay legal guesses.
OFFENSIVE = re.compile(
    codecs.decode(
        ".*(shpx|fuvg|phag|avtt|juber|ovgpu|cbea|betnfz|cvff).*|(nany|nahf|nefr|nff|nffubyr|onfgneq|ovzob|obare|obbo"
        "|obbol|oebgury|ohttre|ohgpu|ohgg|ohggbpx|puvax|pyvgbevf|pbpx|pbvghf|pbaqbz|pbba|penc|penccl|pevccyr|phz|qnza"
        "|qvpx|qvyqb|qbhpur|qlxr|rebgvp|rebgvpn|rerpgvba|snt|sntt?bg|snaal|zbeba|ahqr[ef]g?|sneg|srpny|srprf|travgny|tbbx|tevatb|tlc|tlcfl"
        "|unerz|uneybg|ubzb|ubaxl|ubbxre|ubeal|uhffl|ulzra|vaprfg|wvunq|xvaxl|xenhg|ynovn|yrcre|ylapu|zvqtrg|zbyrfg"
        "|zhynggb|anmv|arteb|avccyr|ahqr|ahqvfg|ahqvgl|betl|cravyr|cravf|cunyyvp|cunyyhf|cvzc|cevpx|chovp|chffl"
        "|cltzl|dhrre|encr|encvfg|erpgny|erpghz|ergneq|fpebghz|frzra|frk|frkl|frkhny|frkhnyyl|fvffl|fynir|fyhg|fzhg"
        "|fzhggl|fbqbzl|fbqbzvgr|fcnfgvp|fcrez|fcvp|fchax|fdhnj|grng|grfgvpyr|grfgvf|gvg|gheq|gjng|intvan|intvany"
        "|ihyin|jnax|jrapu|juvgrl|jbc|encvat)(.?vat)?",
        "rot13",
    )
)


def read_words(folder: Path, spellings: str, max_size: int) -> set[str]:
    """The lower-case ASCII words of the lists whose names match `spellings`, up to a SCOWL size."""
    words = set()
    for path in folder.glob("*-words.*"):
        if re.fullmatch(spellings, path.name.split("-")[0]) and int(path.suffix[1:]) <= max_size:
            words.update(word.decode() for word in path.read_bytes().split() if re.fullmatch(b"[a-z]+", word))
    return words


def is_inflected(word: str, stems: set[str]) -> bool:
    """Whether `word` is a regular plural, third person or past tense of one of `stems`."""
    if word.endswith(("ss", "eed")):
        return False
    if re.search("[^aiou]s$", word):  # the stem may be no word of its own, as in "stats"
        return True
    endings = [("s", ""), ("ed", ""), ("ed", "e"), ("ied", "y")]
    candidates = [word.removesuffix(ending) + stem_end for ending, stem_end in endings if word.endswith(ending)]
    if re.search(r"(.)\1ed$", word):  # a doubled consonant, as in "hopped"
        candidates.append(word[:-3])
    return any(len(stem) > 1 and stem in stems for stem in candidates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, help="where the scowl package is unpacked; / if it is installed")
    share = parser.parse_args().root / "usr" / "share"
    guesses = read_words(share / "dict" / "scowl", "english|american|british|variant_[12]", GUESS_SIZE)
    common = read_words(share / "dict" / "scowl", "english|american", TARGET_SIZE)
    targets = {word for word in common if not is_inflected(word, guesses) and not OFFENSIVE.fullmatch(word)}
    (OUT / "SCOWL-COPYRIGHT.txt").write_bytes((share / "doc" / "scowl" / "copyright").read_bytes())
    for length in LENGTHS:
        for name, words in (("targets", targets), ("guesses", guesses)):
            chosen = sorted(word for word in words if len(word) == length)
            (OUT / f"{name}-{length}.txt").write_text("\n".join(chosen) + "\n")
            print(f"{name}-{length}.txt: {len(chosen)} words")


if __name__ == "__main__":
    main()
