"""Masks secrets in text that is shown or sent."""

import re

_URL_PASSWORD = re.compile(r"(://[^\s:/@]{0,256}:)[^\s/]{1,1024}@")


def mask_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(r"\1***@", text) if "@" in text else text
