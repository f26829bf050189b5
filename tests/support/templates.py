"""Chat templates of our own with the habits of published ones, and random conversations for them.

In each, « and » enclose what is to be learned. Rendered with them, a template is the oracle for itself without them.
"""

import re

_CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
)
_TOOLS = "{% if tools %}<turn>tools\n{{ tools | tojson }}<over>\n{% endif %}"
_ASK = "{{ '<turn>assistant\\n' if add_generation_prompt }}"
_OPEN, _CLOSE = "{{ '«' if m.role == 'assistant' }}", "{{ '»' if m.role == 'assistant' }}"
_LAST_QUESTION = (
    "{% set ns = namespace(asked=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' and not m.content.startswith('<result>') %}"
    "{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}"
)


def turns(body="{{ m.content }}", end="<over>\n", before="", after=_ASK, head="<turn>{{ m.role }}\n"):
    return f"{before}{_TOOLS}{{% for m in messages %}}{head}{_OPEN}{body}{_CALLS}{end}{_CLOSE}{{% endfor %}}{after}"


TEMPLATES = {
    "plain": turns(),
    "trims": turns("{{ m.content | trim }}"),
    "shouts": turns("{{ m.content | upper }}"),
    "quotes as JSON": turns("{{ m.content | tojson(ensure_ascii=true) }}"),
    "adds a system turn": turns(before="{{ '<turn>system\\nBe kind.<over>\\n' if messages[0].role != 'system' }}"),
    "ends the text with a mark": turns(after="{{ '<turn>assistant\\n' if add_generation_prompt else '<done>' }}"),
    "always prompts": turns(after="<turn>assistant\n\n"),
    "has a last end mark": turns(
        end="{{ '<call-over>' if m.tool_calls else '<stop>' if loop.last and m.role == 'assistant' else '<over>' }}"
    ),
    "has a last end mark and a trailer": turns(
        end="{{ '<stop>' if loop.last and m.role == 'assistant' else '<over>' }}",
        after="{{ '<turn>assistant\\n' if add_generation_prompt else '<done>' }}",
    ),
    "ends turns only between them": turns(
        end="{{ '<over>' if not loop.last }}", after="{{ '<over><turn>assistant\\n' if add_generation_prompt }}"
    ),
    "wraps answers and always prompts": turns(
        head="<turn><{{ m.role }}>{{ '<say>' if m.role == 'assistant' }}",
        end="{{ '</say>' if m.role == 'assistant' }}<over>",
        before="<bos><turn><system>Rules.<over>",
        after="<turn><assistant><say>",
    ),
    "needs a question": turns(
        before="{% if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('no') }}{% endif %}"
    ),
    "skips empty content": turns("{% if m.content %}{{ m.content }}{{ '\\n' if m.tool_calls }}{% endif %}"),
    "thinks since the last question": turns(
        head="<turn>{{ m.role }}\n{{ '<think>\\n' if m.role == 'assistant' and loop.index0 > ns.asked }}",
        body="{% if m.role != 'assistant' %}{{ m.content }}{% else %}{% if loop.index0 > ns.asked %}"
        "{{ (m.reasoning_content or (m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content"
        " else '')) | trim }}\n</think>\n{% endif %}{{ m.content.split('</think>')[-1] | trim }}{% endif %}",
        before=_LAST_QUESTION,
        after="{{ '<turn>assistant\\n<think>\\n' if add_generation_prompt }}",
    ),
    "names the tool in its result": turns(
        head="{% if m.tool_calls %}{% set ns.name = m.tool_calls[0].function.name %}{% endif %}"
        "<turn>{{ ns.name if m.role == 'tool' else m.role }}\n",
        before="{% set ns = namespace(name='') %}",
    ),
    "has no headers": (
        "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}<s>{% for m in messages %}"
        "{% if m.role == 'assistant' %}« {{ m.content | trim }}" + _CALLS + "</s>»"
        "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
        "{% else %}{{ '[TOOLS]' ~ tools | tojson if tools and m == asked[-1] }}[ASK]{{ m.content }}[/ASK]"
        "{% endif %}{% endfor %}"
    ),
    "is prose": (
        "{% for m in messages %}{{ m.role | capitalize }}:" + _OPEN + " {{ m.content }}" + _CALLS + "{{ '\\n\\n' }}"
        + _CLOSE + "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    ),
    "builds one string": (
        "{% set ns = namespace(out='') %}{% for m in messages %}{% set turn %}<turn>{{ m.role }}\n" + _OPEN
        + "{{ m.content }}" + _CALLS + "<over>" + _CLOSE + "{% endset %}{% set ns.out = ns.out ~ turn %}{% endfor %}"
        "{{ ns.out }}" + _ASK
    ),
}  # fmt: skip

# Among them are the templates' own marks, and words that another turn will also say.
_WORDS = ["yes", "no", "milk", "assistant", "user", "é字🙂", "?", '"', "\\", "\n", "  ", "{'a': 1}", "<over>", "[/ASK]"]
_WORDS += ["<turn>assistant\n", "</s>", "<stop>", "Assistant:", "<result>ok"]


def unmarked(template):
    return template.replace("«", "").replace("»", "")


def expected(template, messages, tools=None):
    """The text, and each of the assistant's turns in it."""
    from transformers.utils.chat_template_utils import render_jinja_template

    [text], _ = render_jinja_template([messages], tools, chat_template=template)
    return unmarked(text), re.findall(r"(?s)«(.*?)»", text)


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string", "description": "What to look up."}}}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def calling(name, arguments, content=""):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def random_row(rng):
    def say(role, **more):
        return {"role": role, "content": " ".join(rng.choices(_WORDS, k=rng.choice([0, 1, 1, 2, 5]))), **more}

    messages = [say("system")] if rng.random() < 0.4 else []
    has_tools = rng.random() < 0.4
    if not has_tools and rng.random() < 0.2:
        messages.append(say("assistant"))  # a greeting
    for _ in range(rng.randint(1, 4)):
        messages += [say("user") for _ in range(rng.choice([1, 1, 1, 2]))]
        while has_tools and rng.random() < 0.4:
            arguments = rng.choice([{}, {"n": 3}, {"word": rng.choice(_WORDS), "deep": [1, {"on": True}]}])
            messages.append(calling("find", arguments, rng.choice(["", "Wait."])))
            messages += [say("tool") for _ in range(rng.choice([1, 1, 2]))]
        answer = say("assistant", **({"reasoning_content": "Let me see."} if rng.random() < 0.3 else {}))
        if len(answer) == 2 and rng.random() < 0.2:
            answer["content"] = f"<think>\nhm\n</think>\n{answer['content']}"
        messages += [answer, *([say("assistant")] if rng.random() < 0.1 else [])]
    if rng.random() < 0.1:
        messages.append(say("user"))
    return {"messages": messages, **({"tools": [tool("find", "word")]} if has_tools else {})}
