"""Renders a conversation with the model's chat template."""

import re
from collections.abc import Callable

import jinja2.sandbox

from onnxweld.assets.model_assets import ModelAssets, Settings


def compile_chat_template(assets: ModelAssets) -> Callable[[list[Settings]], str] | None:
    """Return a function that renders messages, or None if `assets` has no template or a non-standard one."""
    source = assets.chat_template
    if source is None:
        return None
    config = assets.tokenizer_config
    special_tokens = {
        key: x.get("content") if isinstance(x, dict) else x for key, x in config.items() if key.endswith("_token") and x
    }
    # A template is untrusted code from the model's directory.
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals["strftime_now"] = lambda _: "1 January 2025"

    def render_messages(messages: list[Settings]) -> str:
        return template.render(
            messages=messages, add_generation_prompt=messages[-1]["role"] == "user", **special_tokens
        )

    try:
        template = sandbox.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source))
        render_messages([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}])
    except jinja2.TemplateError, TypeError, ValueError:
        return None
    return render_messages
