"""Reads which option of a multiple-choice question an answer or a label names, as a person would read it."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

Options = Mapping[str, str]  # Each option's text by its letter. The text is empty where the prompt does not give it.
LETTERS = "ABCDEFGHIJ"


def _any_of(words: str) -> str:
    """Makes a pattern of the patterns between the commas. Those in scripts with spaces must be whole words."""
    spaced = "A-Za-zÀ-ÿА-яё"
    patterns = []
    for word in (word.strip() for word in words.split(",")):
        is_spaced = re.match(f"[{spaced}]", word)
        patterns.append(f"(?<![{spaced}]){word}(?![{spaced}])" if is_spaced else word)
    return f"(?i:{'|'.join(patterns)})"


# English, German, French, Spanish, Portuguese, Italian, Russian, Chinese, Japanese and Korean.
_NOUN = _any_of(
    "options?, choices?, letter, opci[oó]n, op[cç][aã]o, opzione, alternativa, letra, lettre, вариант, 选项, 選項"
)
_ANSWER = _any_of(
    "answer, best option, best choice, correct option, correct choice, correct one, right one, choose, chose, pick, "
    "select, go with, going with, Antwort, wähle, richtig ist, r[ée]ponse, choisis, respuesta, elijo, resposta, "
    "escolho, risposta, scelgo, ответ, выбираю, 答案, 答, 选择, 選擇, 选(?!项), 選(?![項択]), 正确的是, "
    "正确选项, 正解, 回答, 정답, 답"
)
_CONCLUSION = _any_of(
    "so, thus, therefore, hence, leaves, also, daher, donc, entonces, as[ií] que, portanto, quindi, значит, поэтому, "
    "所以, 因此, 故, よって, したがって, 따라서"
)
_NEGATION = _any_of(
    "not, cannot, \\w+n't, neither, nor, never, rather than, instead of, unlike, rules? out, ruling out, eliminate, "
    "exclude, nicht, weder, pas, ni, no es, n[aã]o [ée], non [èe], не, ни, 不是, 不选, 不能选, 而非, 并非, 排除"
)
_REJECTION = _any_of(
    "wrong, incorrect, false, not, isn't, doesn't, can't, cannot, ruled out, excluded, unlikely, impossible, falsch, "
    "nicht, faux, fausse, incorrecte, n'est pas, incorrect[ao], incorret[ao], no es, errad[ao], sbagliat[ao], "
    "невер\\w+, не, 不对, 不正确, 错, 不符, 不是, ではな, じゃな, 間違, 誤, 아니, 아닙, 틀"
)
_APPROVAL = _any_of(
    "correct, right, best, true, answer, fits, matches, richtig, correcte, bonne, correct[ao], corret[ao], "
    "corrett[ao], верн\\w+, правильн\\w+, 正确, 对的, 正解, 正し, 정답, 맞"
)
# What may stand between a letter and a word that is about it.
_FILLER = _any_of(
    "is, are, was, would, should, must, will, seems?, appears?, to, be, the, most, likely, probably, clearly, "
    "definitely, also, both, it's, it, here, correct, ist, sind, lautet, die, est, la, c'est, es, correcta, é, a, "
    "correta, è, corretta, это, 是, 为, 為, 应该, 应, 都, 是的, は, が, も, です, 은, 는, 이, 가, 번"
)
_GAP = rf"(?:[\s:=()\[\]\"'“”「」【】—-]|{_FILLER}|{_NOUN})*"
_JOINER = _any_of("or, and, nor, oder, und, noch, ou, et, o, y, e, или, и, 或者?, 和, 与, か, と, 또는, /, &, 、")
_TAGGED = re.compile(r"<answer>(.*?)(?:</answer>|$)|\\boxed\{(?:\\\w+\{)?(.*?)\}", re.DOTALL | re.IGNORECASE)
_ALONE = r"(?<![A-Za-zÀ-ÿ0-9'’/-])(?<![A-Za-z]\.)([A-Ja-j])(?![A-Za-zÀ-ÿ0-9'’+#]|[-.][A-Za-z])"  # noqa: RUF001
_VERB_OR_LINK = _any_of(
    "is, was, would, seems, appears, fits, matches, describes, because, since, as, and, or, nor, but, rather, "
    "instead, not, isn't, can, cannot, can't, does, doesn't, ist, est, es, é, è, oder, und, ou, et, o, y, n'est, no"
)
_NAME_BEFORE = _any_of("vitamin, plan, type, grade, gate, block, class, section, room, figure, team, player, key of")
_LISTED = re.compile(r"(?:^|(?<=\s)|(?<=[^\x00-\x7f]))[(\[]?([A-J])[.):\]、]\)?\s*")
_CONTEXT = 60  # The characters on each side of a letter that can say something about it.
_LONGEST_LABEL = 40  # Beyond an option's own text. A longer label is an essay, unless it opens with its letter.
_LOOKALIKES = str.maketrans("АВСЕ", "ABCE")  # noqa: RUF001


def _normalised(text: str) -> str:
    """Makes wide letters narrow, and drops Markdown's and LaTeX's marks."""
    return re.sub(r"[*_`$]", "", unicodedata.normalize("NFKC", text)).strip()


def _final_part(text: str) -> str:
    """Returns what stands in the last `<answer>` tag or `\\boxed{}`, or else the whole text."""
    text = _normalised(text)
    tagged = _TAGGED.findall(text)
    return "".join(tagged[-1]).strip() if tagged else text


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+(?:[.:,]\d+)*", text.casefold()))


def listed_options(prompt: str) -> dict[str, str]:
    """Returns the last list of options in a prompt, such as "A. Red B. Blue". It is empty if there is none."""
    text = _normalised(prompt)
    lists: list[list[re.Match[str]]] = []
    for mark in _LISTED.finditer(text):
        if mark[1] == "A":
            lists.append([mark])
        elif lists and LETTERS.index(mark[1]) == len(lists[-1]):
            lists[-1].append(mark)
    # An instruction such as "Answer with A) or B)" is no list if a longer one exists.
    marks = max(reversed(lists), key=len, default=[])
    if len(marks) < 2:
        return {}
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    return {mark[1]: text[mark.end() : end].partition("\n")[0].strip() for mark, end in zip(marks, ends, strict=True)}


@dataclass(frozen=True)
class _Mention:
    """A letter in an answer, with the text on both sides of it."""

    letter: str
    before: str
    after: str

    def follows(self, pattern: str) -> bool:
        return bool(re.search(f"{pattern}{_GAP}$", self.before))

    def precedes(self, pattern: str) -> bool:
        """Looks only within the letter's own clause, so that the text of "B) Not enough light" says nothing about B."""
        is_heading = re.match(r"[):\]]\s+[A-Z]|:", self.after)
        return not is_heading and bool(re.match(f"{_GAP}{pattern}", self.after))

    @property
    def is_ordinary_word(self) -> bool:
        """Whether it is an article, a pronoun or a part of a name."""
        is_latin_next = re.match(r" +[A-Za-zÀ-ÿ0-9]", self.after)
        is_verb_next = re.match(rf" +{_VERB_OR_LINK}", self.after)
        if self.letter.islower():
            is_bracketed = self.before.endswith("(") and self.after.startswith(")")
            is_announced = self.follows(_ANSWER) or self.follows(_NOUN)
            ends_clause = not is_latin_next
            return not (is_bracketed or (is_announced and ends_clause) or (not self.before and self.after[:1] in ".)"))
        if self.letter == "I":
            return bool(is_latin_next) and not self.follows(_NOUN) and not self.after.startswith(" is ")
        if self.letter in "AE" and is_latin_next and not is_verb_next:
            starts_sentence = not re.search(r"[\w,] *\Z", self.before)
            return starts_sentence
        return bool(re.search(rf"{_NAME_BEFORE}\s$|°$", self.before))

    @property
    def is_rejected(self) -> bool:
        return self.follows(_NEGATION) or self.precedes(_REJECTION)

    @property
    def is_announced(self) -> bool:
        return self.follows(_ANSWER) or self.precedes(_APPROVAL)

    def is_joined_to(self, following: "_Mention") -> bool:
        """Whether the two stand as in "B or C", or as in "B, C and D"."""
        between = rf"\)?\s*(?:,\s*{_JOINER}?|{_JOINER})\s*(?:{_NOUN}\s*)?\(?{following.letter}(?![a-z])"
        return bool(re.match(between, self.after)) and not (self.after.startswith(",") and following.is_announced)


def _mentions(text: str, options: Options) -> list[_Mention]:
    found = []
    for match in re.finditer(_ALONE, text.replace("/", " / ")):
        start, end = match.span()
        mention = _Mention(match[1], match.string[max(0, start - _CONTEXT) : start], match.string[end : end + _CONTEXT])
        if mention.letter.upper() in options and not mention.is_ordinary_word:
            found.append(mention)
    return found


def _in_groups(mentions: list[_Mention]) -> list[list[_Mention]]:
    """Puts together the letters that stand in one list, since what is said of its ends holds for all of them."""
    groups: list[list[_Mention]] = []
    for mention in mentions:
        if groups and groups[-1][-1].is_joined_to(mention):
            groups[-1].append(mention)
        else:
            groups.append([mention])
    return groups


def _single(groups: list[list[_Mention]]) -> str | None:
    letters = {mention.letter.upper() for group in groups for mention in group}
    return letters.pop() if len(letters) == 1 else None


def _by_text(text: str, options: Options) -> str | None:
    """Returns the one option whose text the answer holds, unless it denies it."""
    said = _words(text)
    wordings = {letter: _words(option) for letter, option in options.items() if _words(option)}
    found = {}
    for letter, wording in wordings.items():
        core = re.sub(r"^(an?|the) ", "", wording)
        if said in (wording, core):
            return letter
        match = re.search(rf"(?<![a-z0-9]){re.escape(core)}(?![a-z0-9])", said)
        if match and not re.search(rf"(?:{_NEGATION}|\bt|\bno){_GAP}(?:an? )?$", said[: match.start()]):
            found[letter] = core
    # "A black cat" is said where "A cat" is an option too.
    longest = [letter for letter, core in found.items() if sum(core in other for other in found.values()) == 1]
    return longest[0] if len(longest) == 1 else None


def read_option(answer: str, options: Options) -> str | None:
    """Returns the letter of the option that the answer settles on. There is none if it names several, or none."""
    text = _final_part(answer)
    text = re.sub(r"(?<!\w)[АВСЕ](?=[.)]|$)", lambda letter: letter[0].translate(_LOOKALIKES), text)  # noqa: RUF001
    groups = [group for group in _in_groups(_mentions(text, options)) if not any(m.is_rejected for m in group)]
    if announced := [group for group in groups if any(mention.is_announced for mention in group)]:
        return _single(announced[-1:])
    if concluded := [group for group in groups if group[0].follows(f"{_CONCLUSION},?")]:
        return _single(concluded[-1:])
    if groups and not groups[0][0].before.strip("([ "):  # It opens with a letter, and goes on to explain.
        has_rival = any(re.search(rf"(?:\n|{_JOINER})[\s(]*$", group[0].before) for group in groups[1:])
        return _single(groups if has_rival else groups[:1])
    return _single(groups) if groups else _by_text(text, options)


def read_label(label: str, listed: Options) -> str | None:
    """Returns the option that a label names. Without a list in the prompt, the label must clearly be an option."""
    text = _final_part(label)
    is_short = len(text) <= _LONGEST_LABEL + max(map(len, listed.values()), default=0)
    if listed and is_short and (option := read_option(text, listed)):
        return option
    lead_in = rf"(?i:the\s+)?(?:\w+\s+)?{_ANSWER}{_GAP}"
    found = re.fullmatch(rf"(?:{lead_in})?\(?([A-J])(?:[.):。]+(?:\s.*)?)?", text, re.DOTALL)
    return found[1] if found else None
