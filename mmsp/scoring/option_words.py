"""Defines patterns for the words with which an answer chooses, rejects or corrects an option.

They cover English, German, French, Spanish, Portuguese, Italian, Russian, Chinese, Japanese and Korean.
"""

import re

_SPACED_SCRIPTS = "A-Za-zÀ-ÿА-яё"


def _any_of(words: str) -> str:
    """Joins the patterns between the commas into one. In a script with spaces, a pattern must match a whole word."""
    patterns = []
    for word in words.split(","):
        pattern = word.strip()
        if re.match(f"[{_SPACED_SCRIPTS}]", pattern):
            pattern = f"(?<![{_SPACED_SCRIPTS}]){pattern}(?![{_SPACED_SCRIPTS}])"
        patterns.append(pattern)
    return f"(?i:{'|'.join(patterns)})"


# These stand before a letter.
NOUN = _any_of(
    "options?, choices?, letter, opci[oó]n, op[cç][aã]o, opzione, alternativa, letra, lettre, вариант, 选项, 選項"
)
ANSWER = _any_of(
    "answer, best option, best choice, correct option, correct choice, correct one, right one, choose, chose, pick, "
    "select, go with, going with, Antwort, wähle, richtig ist, r[ée]ponse, choisis, respuesta, elijo, resposta, "
    "escolho, risposta, scelgo, ответ, выбираю, 答案, 答, 选择, 選擇, 选(?!项), 選(?![項択]), 正确的是, "
    "正确选项, 正解, 回答, 정답, 답"
)
CONCLUSION = _any_of(
    "so, thus, therefore, hence, leaves, daher, deshalb, donc, entonces, as[ií] que, portanto, quindi, значит, "
    "поэтому, 所以, 因此, 故, よって, したがって, 따라서"
)
# German "also" means "so". It opens a clause, and unlike the English word no comma follows it.
GERMAN_ALSO = r"(?:^|[,.;:]\s*)(?i:also)(?: ist es)?\s"
CORRECTION = _any_of(
    "wait, actually, sorry, oops, correction, I mean, I meant, make that, scratch that, on second thoughts?, "
    r"on reflection, in fact, non?(?=[^\w\s]), but(?! also), however, nein, doch, aber, en fait, plutôt, mais, "
    "espera, pero, en realidad, na verdade, anzi, нет, то есть, на самом деле, 不对, 等等, 其实, 更正, いや, "
    "やはり, 아니"
)
FIRST_THOUGHT = _any_of(
    "(?:at first|initially|originally).? I (?:thought|said|chose|picked|guessed), I (?:first|initially) thought, "
    "first guess, first thought, zuerst dachte ich"
)
NEGATION = _any_of(
    "not, cannot, \\w+n't, neither, nor, never, rather than, instead of, unlike, rules? out, ruling out, eliminate, "
    "exclude, nicht, weder, pas, ni, no es, n[aã]o [ée], non [èe], не, ни, 不是, 不选, 不能选, 而非, 并非, 排除"
)
NAME = _any_of("vitamin, plan, type, grade, gate, block, class, section, room, figure, team, player, key of")

# These follow a letter.
REJECTION = _any_of(
    "wrong, incorrect, false, not, isn't, doesn't, can't, cannot, ruled out, excluded, unlikely, impossible, falsch, "
    "nicht, faux, fausse, incorrecte, n'est pas, incorrect[ao], incorret[ao], no es, errad[ao], sbagliat[ao], "
    "невер\\w+, не, 不对, 不正确, 错, 不符, 不是, ではな, じゃな, 間違, 誤, 아니, 아닙, 틀"
)
APPROVAL = _any_of(
    "correct, right, best, better, true, answer, fits, matches, richtig, correcte, bonne, correct[ao], corret[ao], "
    "corrett[ao], верн\\w+, правильн\\w+, 正确, 对的, 正解, 正し, 정답, 맞"
)
AT_FIRST = _any_of("at first, initially")
REASON = _any_of("because, since, as, given, weil, da, denn, car, parce, porque, pois, perché, потому")
VERB = _any_of("is, was, would, seems, appears, fits, matches, describes, ist, est")
VERB_OR_LINK = _any_of(
    "is, was, would, seems, appears, fits, matches, describes, because, since, as, and, or, nor, but, rather, "
    "instead, not, isn't, can, cannot, can't, does, doesn't, ist, est, es, é, è, oder, und, ou, et, o, y, n'est, no"
)

# These may stand between a letter and a word that is about it.
_FILLER = _any_of(
    "is, are, was, would, should, must, will, seems?, appears?, to, be, the, most, likely, probably, clearly, "
    "definitely, also, both, it's, it, here, correct, ist, sind, lautet, die, est, la, c'est, es, correcta, é, a, "
    "correta, è, corretta, это, 是, 为, 為, 应该, 应, 都, 是的, は, が, も, です, 은, 는, 이, 가, 번"
)
GAP = rf"(?:[\s:=()\[\]\"'“”「」【】—-]|{_FILLER}|{NOUN})*"

# These stand between two letters of one list.
JOINER = _any_of("or, and, nor, oder, und, noch, ou, et, o, y, e, или, и, 或者?, 和, 与, か, と, 또는, /, &, 、")
