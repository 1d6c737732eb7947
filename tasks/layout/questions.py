"""Errors that stop a job with a question, and give the options that answer it."""

from typing import TypeAlias

from shardmill.storage.errors import UsageError

Answer: TypeAlias = tuple[str, str]  # What to type or do, and what comes of it.


def ask_about_rows(problem: str, *answers: Answer) -> UsageError:
    return _question(f"what a row is cannot be told, as {problem}", answers)


def ask_about_meaning(problem: str, *answers: Answer) -> UsageError:
    return _question(f"a column would not mean the same in every row, as {problem}", answers)


def _question(problem: str, answers: tuple[Answer, ...]) -> UsageError:
    choices = "".join(f"\n  {option}: {result}" for option, result in answers)
    return UsageError(f"{problem}. Choose one:{choices}")
