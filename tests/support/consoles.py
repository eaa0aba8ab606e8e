"""A Trainer's console: the bar on stderr and the dicts on stdout, as each way of launching it records them."""

from tests.support.logs import FINISHED, bar, trl

WIPE = "\r" + " " * 60 + "\r"


def writes(first, last, total, every=1):
    """Each write, as its stream and its text. tqdm wipes the bar for a dict, and draws it again."""
    yield "err", bar(0, total)
    for step in range(first, last + 1):
        yield "err", bar(step, total)
        if step % every == 0:
            yield from [
                ("err", WIPE),
                ("out", trl(step, step, epoch=round(step / total, 4))),
                ("err", bar(step, total)),
            ]
    if last == total:
        yield from [("err", WIPE), ("out", FINISHED), ("err", bar(total, total) + "\n")]


def one_stream(name, *arguments, **options):
    return "".join(text for stream, text in writes(*arguments, **options) if stream == name)


def unbuffered(*arguments, **options):
    return "".join(text for _, text in writes(*arguments, **options))


def buffered(*arguments, **options):
    """With `2>&1`, stdout arrives 8 KB at a time."""
    log = held = ""
    for stream, text in writes(*arguments, **options):
        log, held = (log + text, held) if stream == "err" else (log, held + text)
        if len(held) > 8192:
            log, held = log + held, ""
    return log + held


def as_wandb_copies_it(*arguments, burst, **options):
    """W&B plays the console on a terminal, so a burst of dicts follows the bar as it stood after the last of them."""
    log, held, drawn = bar(0, arguments[2]) + "\n", [], ""
    for stream, text in writes(*arguments, **options):
        drawn = text if stream == "err" and text != WIPE else drawn
        held += [text] if stream == "out" else []
        if len(held) == burst:
            log, held = log + drawn + "\n" + "".join(held) + WIPE + "\n", []
    return log + drawn + "\n" + "".join(held)


def under_srun(*arguments, line_bytes=1024, **options):
    """`srun --label` passes each dict on at once, but holds the bar, which has no newline, and cuts it anywhere."""
    log = held = ""
    for stream, text in writes(*arguments, **options):
        log, held = (f"{log}0: {text}", held) if stream == "out" else (log, held + text)
        if len(held) >= line_bytes:
            log, held = f"{log}0: {held[:line_bytes]}\n", held[line_bytes:]
    return f"{log}0: {held}\n"
