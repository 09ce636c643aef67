"""Reads which option of a multiple-choice question an answer or a label names, as a person would read it."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from mmsp.scoring import option_words as words
from mmsp.scoring.answers import final_part

Options = Mapping[str, str]  # Each option's text by its capital letter. It is empty if the prompt does not give it.
LETTERS = "ABCDEFGHIJ"

# A letter stands alone unless it is part of a word, or of the likes of "C++", "A-frame" and "e.g.".
_LONE_LETTER = re.compile(
    r"(?<![A-Za-zÀ-ÿ0-9'’/-])(?<![A-Za-z]\.)([A-Ja-j])(?![A-Za-zÀ-ÿ0-9'’+#]|[-.][A-Za-z])"  # noqa: RUF001
)
# An item of a list opens with the likes of "A.", "(b)", "[C]" and "D:".
_LIST_MARK = re.compile(r"(?:^|(?<=\s)|(?<=[^\x00-\x7f]))[(\[]?([A-Ja-j])[.):\]、]\)?\s*")
_CYRILLIC_LETTER = re.compile(r"(?<!\w)[АВСЕ](?=[.)]|$)")  # noqa: RUF001
_CYRILLIC_TO_LATIN = str.maketrans("АВСЕ", "ABCE")  # noqa: RUF001
_CLOSING_MARKS = " .,;/。"  # They end an option's text, or part it from the next option.
_CONTEXT = 60  # The characters on each side of a letter that can say something about it.
_LONGEST_LABEL = 40  # A label this much longer than any option is free text, unless it opens with its letter.


def listed_options(prompt: str) -> dict[str, str]:
    """Returns the last list of options in a prompt, such as "A. Red B. Blue". It is empty if there is none."""
    text = _normalised(prompt)
    # Beside a list in capitals, one in lower case holds the statements that the options are about.
    return _find_list(text, LETTERS) or _find_list(text, LETTERS.lower())


def read_option(answer: str, options: Options) -> str | None:
    """Returns the letter of the option that the answer settles on, or None if it names several or none."""
    text = _final_part(answer)
    if letter := _by_exact_text(text, options):
        return letter
    text = _CYRILLIC_LETTER.sub(lambda match: match[0].translate(_CYRILLIC_TO_LATIN), text)
    groups = _standing_groups(_mentions(text, options))
    if not groups:
        return _by_contained_text(text, options)

    announced = [group for group in groups if _is_announced(group)]
    if announced:
        return _only_letter(announced[-1:])
    concluded = [group for group in groups if group[0].is_concluded]
    if concluded:
        return _only_letter(concluded[-1:])
    first, *others = groups
    if first[0].opens_answer and not any(group[0].is_alternative for group in others):
        return _only_letter([first])  # The rest of the answer only explains its first letter.
    return _only_letter(groups)


def read_label(label: str, listed: Options) -> str | None:
    """Returns the option that a label names. Without a list in the prompt, the label must clearly be an option."""
    text = _final_part(label)
    if letter := _by_exact_text(text, listed):
        return letter
    if _find_list(text, LETTERS.lower()):
        return None  # It answers the parts (a) and (b) of a question.
    longest_option = max(map(len, listed.values()), default=0)
    is_short = len(text) <= longest_option + _LONGEST_LABEL
    if listed and is_short and (letter := read_option(text, listed)):
        return letter
    lead_in = rf"(?i:the\s+)?(?:\w+\s+)?{words.ANSWER}{words.GAP}"
    match = re.fullmatch(rf"(?:{lead_in})?\(?([A-J]|[a-j](?=\)))(?:[.):。]+(?:\s.*)?)?", text, re.DOTALL)
    return match[1].upper() if match else None


def _normalised(text: str) -> str:
    """Makes wide letters narrow, and drops Markdown's and LaTeX's marks."""
    return re.sub(r"[*_`$]", "", unicodedata.normalize("NFKC", text)).strip()


def _final_part(text: str) -> str:
    return final_part(_normalised(text))


def _find_list(text: str, letters: str) -> dict[str, str]:
    """Returns the options of the longest list that is marked with these letters, and of the last among equals."""
    marks = [mark for mark in _LIST_MARK.finditer(text) if mark[1] in letters]
    # An option's text may end like a mark, as in "C. Point A.", so the marks that open a line are also tried alone.
    opening_a_line = [mark for mark in marks if not text[: mark.start()].rpartition("\n")[2].strip()]
    lists = _in_sequence(opening_a_line, letters) + _in_sequence(marks, letters)
    # An instruction such as "Answer with A) or B)" is no list if a longer one exists.
    chosen = max(lists, key=lambda marks: (len(marks), marks[0].start()), default=[])
    if len(chosen) < 2:
        return {}
    ends = [mark.start() for mark in chosen[1:]] + [len(text)]
    options = {}
    for mark, end in zip(chosen, ends, strict=True):
        first_line = text[mark.end() : end].partition("\n")[0]
        options[mark[1].upper()] = first_line.strip()
    return options


def _in_sequence(marks: list[re.Match[str]], letters: str) -> list[list[re.Match[str]]]:
    """Divides marks into lists that run from the first letter on. A mark that is out of order is left out."""
    lists: list[list[re.Match[str]]] = []
    for mark in marks:
        position = letters.index(mark[1])
        if position == 0:
            lists.append([mark])
        elif lists and position == len(lists[-1]):
            lists[-1].append(mark)
    return lists


@dataclass(frozen=True)
class _Mention:
    """A letter in an answer, with the text on both sides of it."""

    letter: str
    before: str
    after: str

    def follows(self, pattern: str) -> bool:
        return bool(re.search(f"{pattern}{words.GAP}$", self.before))

    def precedes(self, pattern: str) -> bool:
        """Looks only within the letter's own clause, so that the text of "B) Not enough light" says nothing about B."""
        is_heading = re.match(r"[):\]]\s+[A-Z]|:", self.after)
        return not is_heading and bool(re.match(f"{words.GAP}{pattern}", self.after))

    @property
    def _has_word_next(self) -> bool:
        return bool(re.match(r" +[A-Za-zÀ-ÿ0-9]", self.after))

    @property
    def ends_clause(self) -> bool:
        """Whether the sentence says no more about the letter, except for a reason."""
        return not re.match(rf"\)? +(?!{words.REASON})[a-zà-ÿ]", self.after)

    @property
    def is_ordinary_word(self) -> bool:
        """Whether the letter is an article, a pronoun or a part of a name."""
        if self.letter.islower():
            return not self._is_lower_case_option
        if self.letter == "I":
            return self._has_word_next and not self.follows(words.NOUN) and not self.after.startswith(" is ")
        has_verb_next = re.match(rf" +{words.VERB_OR_LINK}", self.after)
        if self.letter in "AE" and self._has_word_next and not has_verb_next:
            starts_sentence = not re.search(r"[\w,] *\Z", self.before)
            return starts_sentence
        return bool(re.search(rf"{words.NAME}\s$|°$", self.before))

    @property
    def _is_lower_case_option(self) -> bool:
        if self.before.endswith("(") and self.after.startswith(")"):
            return True
        if not self.before:
            return self.after[:1] in ("", ".", ")") or bool(re.match(rf",? +{words.REASON}", self.after))
        is_introduced = self.follows(words.ANSWER) or self.follows(words.NOUN) or self.follows_correction
        can_be_article = self._has_word_next and not re.match(rf" +(?:{words.REASON}|{words.VERB})", self.after)
        return is_introduced and not can_be_article

    @property
    def is_rejected(self) -> bool:
        return self.follows(words.NEGATION) or self.precedes(words.REJECTION)

    @property
    def is_first_thought(self) -> bool:
        """Whether the letter stands as in "At first I thought A", or as in "A seems right at first"."""
        return self.follows(words.FIRST_THOUGHT) or self.precedes(rf"(?:\w+ ){{0,2}}{words.AT_FIRST}")

    @property
    def follows_correction(self) -> bool:
        return self.follows(f"{words.CORRECTION}[,.!]*")

    @property
    def is_announced(self) -> bool:
        return self.follows(words.ANSWER) or self.precedes(words.APPROVAL)

    @property
    def is_concluded(self) -> bool:
        if self.follows(f"{words.CONCLUSION},?"):
            return True
        return self.ends_clause and self.follows(words.GERMAN_ALSO)

    @property
    def opens_answer(self) -> bool:
        return not self.before.strip("([ ")

    @property
    def is_alternative(self) -> bool:
        """Whether the letter opens a line or follows a word such as "or", and so rivals an earlier letter."""
        return bool(re.search(rf"(?:\n|{words.JOINER})[\s(]*$", self.before))

    def is_joined_to(self, following: "_Mention") -> bool:
        """Whether the two letters stand as in "B or C", or as in "B, C and D"."""
        joiner = words.JOINER
        between = rf"\)?\s*(?:,\s*{joiner}?|{joiner})\s*(?:{words.NOUN}\s*)?\(?{following.letter}(?![a-z])"
        starts_new_clause = self.after.startswith(",") and following.is_announced
        return bool(re.match(between, self.after)) and not starts_new_clause


def _mentions(text: str, options: Options) -> list[_Mention]:
    """Returns the letters in the text that stand for options."""
    quoted = _quoted_positions(text, options)
    spaced = text.replace("/", " / ")  # In "B/C" both letters count.
    mentions = []
    for match in _LONE_LETTER.finditer(spaced):
        start, end = match.span()
        added_spaces = 2 * spaced.count("/", 0, start)
        if match[1].upper() not in options or start - added_spaces in quoted:
            continue
        mention = _Mention(
            match[1], before=spaced[max(0, start - _CONTEXT) : start], after=spaced[end : end + _CONTEXT]
        )
        if not mention.is_ordinary_word:
            mentions.append(mention)
    return mentions


def _quoted_positions(text: str, options: Options) -> set[int]:
    """Returns the positions at which the text quotes an option. A letter there, as in "Point C", names no option."""
    positions: set[int] = set()
    for option in options.values():
        wording = _plain(option)
        if len(wording) < 2:
            continue
        for match in re.finditer(rf"(?<![a-z0-9]){re.escape(wording)}(?![a-z0-9])", text, re.IGNORECASE):
            positions.update(range(*match.span()))
    return positions


def _standing_groups(mentions: list[_Mention]) -> list[list[_Mention]]:
    """Groups the letters that stand in one list, and returns the groups that the answer does not take back.

    What is said of the ends of a list holds for all of its letters.
    """
    groups: list[list[_Mention]] = []
    for mention in mentions:
        if groups and groups[-1][-1].is_joined_to(mention):
            groups[-1].append(mention)
        else:
            groups.append([mention])
    standing = [group for group in groups if not any(mention.is_rejected for mention in group)]
    second_thoughts = [group for group in standing if not any(mention.is_first_thought for mention in group)]
    return second_thoughts or standing


def _is_announced(group: list[_Mention]) -> bool:
    # "No wait, C." corrects an earlier letter, and "but C is plausible too" does not.
    is_correction = group[0].follows_correction and group[-1].ends_clause
    return is_correction or any(mention.is_announced for mention in group)


def _only_letter(groups: list[list[_Mention]]) -> str | None:
    letters = {mention.letter.upper() for group in groups for mention in group}
    return letters.pop() if len(letters) == 1 else None


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(_CLOSING_MARKS)


def _by_exact_text(text: str, options: Options) -> str | None:
    """Returns the one option whose text is the whole answer. A lone letter stands for its own option instead."""
    answer = _plain(text)
    if not answer or answer.strip("()").upper() in options:
        return None
    letters = [letter for letter, option in options.items() if _plain(option) == answer]
    return letters[0] if len(letters) == 1 else None


def _only_words(text: str) -> str:
    return " ".join(re.findall(r"\w+(?:[.:,]\d+)*", text.casefold()))


def _by_contained_text(text: str, options: Options) -> str | None:
    """Returns the one option whose text the answer holds and does not deny."""
    answer = _only_words(text)
    contained = {}
    for letter, option in options.items():
        wording = _only_words(option)
        if not wording:
            continue
        without_article = re.sub(r"^(an?|the) ", "", wording)
        if answer in (wording, without_article):
            return letter
        match = re.search(rf"(?<![a-z0-9]){re.escape(without_article)}(?![a-z0-9])", answer)
        if match and not _ends_in_denial(answer[: match.start()]):
            contained[letter] = without_article
    # An answer that holds "a black cat" holds the option "a cat" too.
    longest = []
    for letter, wording in contained.items():
        others = [other for other_letter, other in contained.items() if other_letter != letter]
        if not any(wording in other for other in others):
            longest.append(letter)
    return longest[0] if len(longest) == 1 else None


def _ends_in_denial(text: str) -> bool:
    # The text has lost its apostrophes, so "isn't" ends in a lone t.
    return bool(re.search(rf"(?:{words.NEGATION}|\bt|\bno){words.GAP}(?:an? )?$", text))
