"""Every field of a chat is obeyed or refused, and its tokens are those of `transformers`."""

import json
from pathlib import Path

import numpy as np
import pytest

import fedjax_ssp as fs
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.sources.text import tokenizer
from fedjax_ssp.data.sources.text.chat_layouts import Chat
from fedjax_ssp.data.sources.text.chat_templates import ChatTemplate
from fedjax_ssp.data.sources.text.chats import ChatFormat
from fedjax_ssp.data.sources.text.conventions import text_conventions
from fedjax_ssp.data.sources.text.tokenizer import HubTokenizer
from fedjax_ssp.data.tokens import with_next_tokens
from tests.fixtures.language_samples import CHARACTERS, SHORT, TINY, chat, configured, write_lines, write_tokenizer

PROMPT = "{{ 'assistant:' if add_generation_prompt }}"
PLAIN = "{% for m in messages if m.role != 'developer' %}{{ m.role }}:{{ m.content }}<end>{% endfor %}" + PROMPT
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
WITH_CALLS = PLAIN.replace("<end>", CALLS + "<end>")
WITH_TOOLS = "{% for tool in tools %}[{{ tool.name }}]{% endfor %}" + WITH_CALLS
FORMAT_3 = text_conventions(Rules(follows_transformers=False))


def say(role, content, **more):
    return {"role": role, "content": content} | more


ASK, ANSWER = say("user", "Q"), say("assistant", "A")
CALL = say("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": '{"a": 1}'}}])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)


def load(lines, keys=(("data.max_tokens", 200),)):
    own = {"data.source": write_lines("a.jsonl", lines), "data.tokenizer": "./own", "model.name": "transformer"}
    return fs.load_data(configured(own, dict(keys)))


def spelt(tokens):
    return "".join(CHARACTERS[token] for token in tokens if token >= 0)


def read_and_learnt(line, template=PLAIN):
    write_tokenizer("own", template)
    rows = load([line]).train
    return spelt(rows.x[0][rows.x[0] > 0]), spelt(rows.y[0])


def said(speaker, value, **more):
    return {"from": speaker, "value": value} | more


@pytest.mark.parametrize(
    "line",
    [
        {"messages": [say("system", "S"), ASK, say("assistant", "no", weight=0), ASK, ANSWER]},
        {"system": "S", "messages": [ASK, say("assistant", "no", weight=0), ASK, ANSWER | {"tool_calls": None}]},
        {
            "conversations": [
                said("system", "S"),
                said("human", "Q"),
                said("gpt", "no", weight=0),
                ASK,
                said("gpt", "A"),
            ]
        },
        {"system": "S", "prompt": [ASK, say("assistant", "no"), ASK], "completion": [ANSWER]},
    ],
)
def test_every_layout_gives_the_same_chat(line):
    assert read_and_learnt(line) == ("system:S<end>user:Q<end>assistant:no<end>user:Q<end>assistant:A", "A<end>")


def test_a_prompt_and_a_completion_are_a_question_and_its_answer():
    assert read_and_learnt({"prompt": "Q", "completion": "A"}) == ("user:Q<end>assistant:A", "A<end>")


@pytest.mark.parametrize(
    "call", [CALL, said("function_call", '{"name": "f", "arguments": {"a": 1}}')], ids=["messages", "ShareGPT"]
)
def test_a_tool_call_is_learnt_with_its_arguments_unescaped(call):
    line = {"messages": [ASK, call, said("observation", "5"), ANSWER]}
    assert read_and_learnt(line, WITH_CALLS)[1] == 'f{"a": 1}<end>A<end>'


def test_a_tool_call_may_end_with_another_token_than_an_answer():
    template = WITH_CALLS.replace("<end>", "{{ '<eot>' if m.tool_calls else '<end>' }}")
    assert read_and_learnt({"messages": [ASK, CALL, say("tool", "5"), ANSWER]}, template)[1] == 'f{"a": 1}<eot>A<end>'


@pytest.mark.parametrize("in_files", [False, True])
def test_the_tool_use_template_is_for_chats_with_tools(in_files):
    write_tokenizer("own", [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": WITH_TOOLS}])
    if in_files:
        write_tokenizer("own", "unused")
        Path("own/chat_template.jinja").write_text(PLAIN)
        Path("own/additional_chat_templates").mkdir()
        Path("own/additional_chat_templates/tool_use.jinja").write_text(WITH_TOOLS)
    x = load([chat("Q", "A"), chat("Q", "A", tools='[{"name": "f"}]')]).train.x
    assert [spelt(row[row > 0]) for row in x] == ["user:Q<end>assistant:A", "[f]user:Q<end>assistant:A"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"messages": [ASK, CALL]}, "leaves out a tool call of message 2"),
        ({"messages": [say("developer", "user"), ASK, ANSWER]}, r"leaves out text .* message 1 \(developer\)"),
        ({"messages": [ASK, ANSWER | {"reasoning_content": "so"}]}, "leaves out text in the reasoning_content"),
        (chat("Q", "A", tools=[{"name": "f"}]), "leaves out the chat's tools"),
        (chat([{"type": "image", "text": None}], "A"), "part 1 of message 1 is not text"),
        (chat("Q", "A<end>B"), "goes on after <end>"),
        (chat("Q", "A", images=["a.png"]), "images would be ignored"),
        (chat("Q", "A", weight=0), "weight would be ignored"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "must be 0 or 1"),
        ({"messages": [ASK, ANSWER | {"weight": 0}]}, "nothing to learn"),
        ({"messages": [ASK, ANSWER | {"train": False}]}, "write a weight"),
        ({"system": "S", "messages": [say("system", "T"), ASK, ANSWER]}, "different system message"),
        ({"prompt": "Q", "completion": "A", "label": False}, "label is false"),
        ({"messages": [ASK, CALL | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "cannot be read as JSON"),
    ],
)
def test_what_would_be_lost_is_refused_with_its_line(line, message):
    write_tokenizer("own", PLAIN)
    with pytest.raises(fs.InputError, match=f"a.jsonl, line 2: .*{message}"):
        load([chat("Q", "A"), line])


def test_text_that_a_template_escapes_is_kept_and_text_that_it_cuts_is_refused():
    escaping = PLAIN.replace("m.content", "m.content | trim | tojson if m.role == 'user' else m.content")
    assert read_and_learnt(chat(' "Q" ', "A"), escaping)[0] == r'user:"\"Q\""<end>assistant:A'
    with pytest.raises(fs.InputError, match="leaves out text in the content of message 2"):
        read_and_learnt(chat("Q", "<think>so</think>A"), PLAIN.replace("m.content", "m.content.split('</think>')[-1]"))


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (PLAIN, "<end>"),
        (PLAIN.replace("<end>", ";"), ";"),
        (PLAIN.replace("{{ m.role }}", "{{ loop.index if m.role == 'user' }}{{ m.role }}"), "<end>"),
        (PLAIN.replace("'assistant:'", "'assistant:(hm)'"), "<end>"),
    ],
    ids=["plain", "no special token", "numbered turns", "a cue to think"],
)
def test_each_answer_of_many_is_found(template, end):
    turns = [f"{kind}{number}" for number in range(7) for kind in "QA"]
    assert read_and_learnt(chat(*turns), template)[1] == "".join(f"A{number}{end}" for number in range(7))


@pytest.mark.parametrize("template", [PLAIN, PLAIN.replace("<end>", ";")], ids=["plain", "no special token"])
def test_a_long_chat_renders_each_message_a_few_times(template, monkeypatch):
    rendered, render = [], ChatTemplate.render

    def counting(self, chat, as_prompt=False):
        rendered.append(len(chat.messages))
        return render(self, chat, as_prompt)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    _, labels = ChatFormat(HubTokenizer(write_tokenizer("own", template))).example(Chat([ASK, ANSWER] * 400))
    assert np.sum(labels >= 0) == 800 and sum(rendered) < 5 * 800


def test_chats_are_cut_only_if_the_config_sets_the_length():
    write_tokenizer("own", PLAIN)
    lines = [chat("Q", "A"), chat("Q", "A" * 100)]
    with pytest.raises(fs.InputError, match=r"1 of 2 chats .* line 2\. Set data\.max_tokens = 117"):
        load(lines, {})
    assert len(load(lines, {"data.max_tokens": 64}).train.x) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "used", "left_out"),
    [
        ([chat("Q", "A")] * 18 + [chat("Q" * 40, "A")] * 2, "examples", {"no answer within data.max_tokens": 2}),
        ([{"text": "some words"}] * 18 + [{"text": " "}] * 2, "documents", {"no text": 2}),
    ],
)
def test_the_summary_accounts_for_every_line(lines, used, left_out, one_accelerator):
    keys = {"data.source": write_lines("a.jsonl", lines), "data.tokenizer": write_tokenizer("own", PLAIN)}
    summary = fs.train(config=configured(SHORT, TINY, keys, {"data.max_tokens": 20, "stop.updates": 2})).summary
    assert (summary["rows_read"], summary[used], summary["rows_left_out"]) == (20, 18, left_out)


def test_a_run_of_format_3_reads_its_chats_as_it_began():
    line = {"system": "S", "messages": [ASK, CALL, ASK, ANSWER | {"weight": 0}]}
    chats = FORMAT_3.chat_format(FORMAT_3.tokenizer(write_tokenizer("own", PLAIN)))
    tokens, labels = chats.example(FORMAT_3.read_chat(line, "messages"))
    assert (spelt(tokens), spelt(labels)) == ("user:Q<end>assistant:<end>user:Q<end>assistant:A<end>", "<end>A<end>")


def test_a_document_gets_its_start_and_its_end_once():
    own = HubTokenizer(write_tokenizer("own", PLAIN, adds_start=True))
    assert spelt(own.stream(["<s>a<eot>", "b", "<s>c", "d<eot>\n"])) == "<s>a<eot><s>b<eot><s>c<eot><s>d<eot>\n"
    assert [spelt(ids) for ids in own.encode(["<s>a", "a"], as_whole=True)] == ["<s>a", "<s>a"]


def test_a_cell_of_text_ends_with_the_first_of_a_list_of_ends():
    folder = write_tokenizer("own", PLAIN)
    Path("own/tokenizer_config.json").write_text("{}")
    Path("own/config.json").write_text('{"model_type": "llama", "vocab_size": 99, "eos_token_id": [2, 0]}')
    _, y = with_next_tokens(folder, ["abc", "abc<eot>"], 5)
    assert [spelt(row) for row in y] == ["bc<end>", "bc<eot>"]


@pytest.mark.parametrize("number", range(4))
def test_llama_2_has_the_ids_of_transformers(number, monkeypatch):
    saved = json.loads(Path(__file__).with_name("llama2.json").read_text())
    case, as_saved = saved["cases"][number], saved["cases"][-1]
    Path("tokenizer.json").write_text(json.dumps(saved["tokenizer"]))
    Path("tokenizer_config.json").write_text(json.dumps(case["settings"]))
    own = HubTokenizer(str(Path.cwd()))
    assert own.encode(saved["texts"], as_whole=False) == case["ids"]
    assert FORMAT_3.tokenizer(own.name).encode(saved["texts"], as_whole=False) == as_saved["ids"]
    monkeypatch.setattr(tokenizer, "_PIECE", 1)
    assert own.stream(saved["texts"][-1:]).tolist() == case["ids"][-1]
