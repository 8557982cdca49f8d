"""Logs go to standard error: readable on a terminal, and JSON lines elsewhere.

Never log a prompt or generated text.
"""

import logging
import sys

import structlog


def configure_logs(role: str, level: str = "info") -> None:
    def add_role(_logger: object, _method: str, event: structlog.typing.EventDict) -> object:
        return {"role": role, **event}

    on_terminal = sys.stderr.isatty()
    shared: list[structlog.typing.Processor] = [
        add_role,  # type: ignore[list-item]
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if on_terminal else "iso", utc=not on_terminal),
    ]
    # A plain traceback prints no local variables, which could hold a prompt. repr() keeps control
    # characters in a value from reaching the terminal.
    render: list[structlog.typing.Processor] = (
        [
            structlog.dev.ConsoleRenderer(
                repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
            )
        ]
        if on_terminal
        else [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    )
    structlog.configure(
        processors=[*shared, *render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # Libraries' own warnings take the same form.
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
