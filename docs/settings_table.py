"""An MkDocs hook that fills the API page's table of settings from the config's own help."""

from dataclasses import fields

from disco_trl import GDCConfig


def on_page_markdown(markdown, **context):
    own = [entry for entry in fields(GDCConfig) if entry.name in GDCConfig.__annotations__]
    rows = [f"| `{entry.name}` | `{entry.default!r}` | {entry.metadata['help']} |" for entry in own]
    return markdown.replace("<!-- settings -->", "\n".join(["| Field | Default | Meaning |", "|---|---|---|", *rows]))
