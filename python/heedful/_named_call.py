"""Settings as the text that a graph's operator carries. bindings/named_call.h reads it."""

from heedful._options import Settings


def settings_text(settings: Settings, **more: object) -> str:
    if settings.dropout_steps is not None:
        settings = settings._replace(dropout_steps=(0, 0, *settings.dropout_steps)[-3:])
    words = []
    for name, value in (settings._replace(dropout=settings.dropout or None)._asdict() | more).items():  # type: ignore[arg-type]
        if value is not None and value is not False:
            parts = value if isinstance(value, (tuple, list)) else [1 if value is True else value]
            words.append(f"{name}={','.join(map(str, parts))}")
    return " ".join(words)
