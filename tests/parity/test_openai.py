"""`quern serve` with real models, through OpenAI's own client, which here checks each response against its types."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from safetensors.numpy import save_file
from serving import quern_server

KEY = "sesame"
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": NAME, "temperature": 0, "max_tokens": 12}
TEMPLATE_WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# The client says this of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Capital(pydantic.BaseModel):
    town: Literal["Oslo", "Paris"]
    is_large: bool


def client_of(server, key=KEY):
    # The environment may name a proxy.
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=server.url + "/v1", api_key=key, max_retries=0, http_client=direct, _strict_response_validation=True
    )


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("adapter"), np.random.default_rng(0)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": rng.normal(0, 0.3, shape)
        for layer in range(30)
        for half, shape in [("A", (2, 576)), ("B", (576, 2))]
    }
    save_file({name: values.astype("f4") for name, values in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(bin_dir, smollm2, adapter):
    with quern_server(bin_dir / "quern", smollm2, "--api-key", KEY, "--adapter", f"noisy={adapter}") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


def test_models(client):
    assert [model.id for model in client.models.list()] == [NAME, "noisy"]
    assert client.models.retrieve(NAME).id == NAME


def test_the_clients_own_helper_gathers_several_streamed_choices(client):
    # A newline is held back, so the choices that start with one show their first text after the others.
    newline_or_a = {"198": 100, "49": 96}
    asked = {"messages": QUESTION, **GREEDY, "temperature": 1, "max_tokens": 3, "n": 6, "seed": 0, "logprobs": True}
    with client.chat.completions.stream(logit_bias=newline_or_a, **asked) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [choice.index for choice in choices] == list(range(6))
    for choice in choices:
        assert "".join(score.token for score in choice.logprobs.content) == choice.message.content


def test_a_chat_is_the_same_whole_and_streamed(client):
    asked = {"messages": QUESTION, "logprobs": True, "top_logprobs": 2, **GREEDY}
    whole = client.chat.completions.create(**asked)
    reply, scores = whole.choices[0].message, whole.choices[0].logprobs.content
    assert "Paris" in reply.content
    assert b"".join(bytes(score.bytes) for score in scores).decode() == reply.content
    assert all(score.logprob == score.top_logprobs[0].logprob > score.top_logprobs[1].logprob for score in scores)
    *chunks, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **asked)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.content
    assert sum(len(chunk.choices[0].logprobs.content) for chunk in chunks[1:]) == len(scores)
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage.total_tokens == whole.usage.prompt_tokens + len(scores)
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    again = client.chat.completions.create(messages=[*QUESTION, reply, *QUESTION], **GREEDY | {"max_tokens": 1})
    assert again.usage.prompt_tokens > whole.usage.total_tokens


def test_each_name_gives_what_generate_does_under_many_clients(client, quern, smollm2, adapter):
    command = ["generate", "--model", smollm2, "--prompt", "A mill", "--temperature", 0, "--max-tokens", 12, "--json"]
    expected = {NAME: json.loads(quern(*command)), "noisy": json.loads(quern(*command, "--adapter", adapter))}
    assert expected[NAME]["text"] != expected["noisy"]["text"]

    def complete(name):
        return client.completions.create(prompt="A mill", **GREEDY | {"model": name}).choices[0].text

    names = [NAME, "noisy"] * 8
    with ThreadPoolExecutor(len(names)) as clients:
        assert list(clients.map(complete, names)) == [expected[name]["text"] for name in names]


def test_the_options_of_a_completion(client):
    def texts(**options):
        asked = GREEDY | {"prompt": "one, two, three,"} | options
        return [choice.text for choice in client.completions.create(**asked).choices]

    assert texts(stop=[" six"]) == [" four, five,"]
    assert texts(frequency_penalty=2, presence_penalty=2) != texts()
    assert texts(logit_bias={"17": 100}, max_tokens=2) == ["!!"]
    drawn = texts(temperature=2, seed=5, n=2)
    assert drawn[0] != drawn[1]
    assert drawn == texts(temperature=2, seed=5, n=2)
    scores = client.completions.create(prompt="one, two,", logprobs=1, **GREEDY | {"max_tokens": 2}).choices[0].logprobs
    assert scores.tokens == [" three", ","]
    assert scores.text_offset == [0, 6]
    # The client's type for a chunk is that of a whole completion, which always has a finish_reason.
    lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
    stream = lenient.completions.create(prompt="one, two, three,", stream=True, stop=" six", **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in stream) == " four, five,"


def test_a_reply_is_parsed_into_its_schema(client):
    reply = client.chat.completions.parse(messages=QUESTION, response_format=Capital, **GREEDY | {"max_tokens": 60})
    assert isinstance(reply.choices[0].message.parsed, Capital)
    assert list(json.loads(reply.choices[0].message.content)) == ["town", "is_large"]


def test_errors_become_the_clients_exceptions(server, client):
    with pytest.raises(openai.AuthenticationError):
        client_of(server, "wrong").models.list()
    with pytest.raises(openai.NotFoundError) as refusal:
        client.chat.completions.create(messages=QUESTION, model="other")
    assert refusal.value.code == "model_not_found"
    for field, value in [("tools", [openai.pydantic_function_tool(Capital)]), ("web_search_options", {}), ("top_p", 2)]:
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(messages=QUESTION, **GREEDY, **{field: value})
        assert refusal.value.param == field
    with pytest.raises(openai.APIStatusError) as refusal:
        client.completions.create(prompt="a" * (20 << 20), model=NAME)
    assert refusal.value.status_code == 413


def test_a_forced_call_and_then_sigterm(bin_dir, smollm2, tmp_path):
    (tmp_path / "tools.jinja").write_text(TEMPLATE_WITH_TOOLS)
    with quern_server(bin_dir / "quern", smollm2, "--chat-template", tmp_path / "tools.jinja") as server:
        chat = client_of(server).chat.completions
        tool = openai.pydantic_function_tool(Capital, name="note")
        choice = {"type": "function", "function": {"name": "note"}}
        with chat.stream(messages=QUESTION, tools=[tool], tool_choice=choice, **GREEDY | {"max_tokens": 80}) as stream:
            reply = stream.get_final_completion().choices[0].message
        assert not reply.content
        assert isinstance(reply.tool_calls[0].function.parsed_arguments, Capital)

        messages = [*QUESTION, reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Noted."}]
        asked = {"tools": [tool], "tool_choice": "none", "extra_body": {"ignore_eos": True}, **GREEDY}
        chunks = chat.create(messages=messages, stream=True, **asked)
        server.process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_granite_calls_a_tool_and_reads_its_result(bin_dir, granite):
    class Weather(pydantic.BaseModel):
        town: str
        unit: Literal["C", "F"]

    strict = openai.pydantic_function_tool(Weather, name="weather", description="Tells the weather in a town.")
    loose = {"type": "function", "function": strict["function"] | {"strict": False}}
    messages = [{"role": "user", "content": "What is the weather in Oslo, in C?"}]
    asked = {"model": "granite", "temperature": 0, "max_tokens": 60}
    with quern_server(bin_dir / "quern", granite, "--name", "granite") as server:
        chat = client_of(server).chat.completions
        for tool, mode in [(loose, "auto"), (strict, "auto"), (loose, "required")]:
            with chat.stream(messages=messages, tools=[tool], tool_choice=mode, **asked) as stream:
                choice = stream.get_final_completion().choices[0]
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", "")
            (call,) = choice.message.tool_calls
            assert json.loads(call.function.arguments) == {"town": "Oslo", "unit": "C"}
        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "17 C and rain"}]
        assert "17" in chat.create(messages=messages, tools=[loose], **asked).choices[0].message.content
