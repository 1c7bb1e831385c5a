"""Constrained decoding against Python's `jsonschema`: what is drawn is valid, and what is valid can be drawn."""

import itertools
import json
import random
import re
import subprocess

import pytest
from jsonschema import Draft202012Validator
from schemas import CASES, random_schema, record, text


def validator(schema):
    return Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)


def parse_strictly(document):
    def unique(pairs):
        assert len(dict(pairs)) == len(pairs), document
        return dict(pairs)

    value = json.loads(document, object_pairs_hook=unique)
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # fails on a lone surrogate or an overflow
    return value


@pytest.fixture
def constrain(bin_dir, smollm2, tmp_path):
    def run(schemas, samples=0, texts=None):
        jobs = [
            {"schema": json.dumps(schema), "samples": samples, "texts": texts[index] if texts else []}
            for index, schema in enumerate(schemas)
        ]
        (tmp_path / "jobs.json").write_text(json.dumps(jobs))
        done = subprocess.run([bin_dir / "schema_driver", smollm2, tmp_path / "jobs.json"], capture_output=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def count_valid(schema, result):
    assert "error" not in result, (schema, result["error"])
    for document in result["samples"]:
        assert document is not None, f"a sample of {schema} did not end"
        validator(schema).validate(parse_strictly(document))
    return len(result["samples"])


def test_the_validator_checks_formats():
    for name in ["date", "time", "date-time", "uuid", "email", "ipv4", "ipv6"]:
        assert not validator(text(format=name)).is_valid("no"), name


def test_a_thousand_samples_from_noise_are_valid(constrain):
    schemas = [schema for schema, _ in CASES]
    assert sum(map(count_valid, schemas, constrain(schemas, samples=20))) >= 1000


def test_samples_of_random_schemas_are_valid(constrain):
    rng = random.Random(0)
    schemas = [random_schema(rng) for _ in range(300)]
    valid = 0
    for schema, result in zip(schemas, constrain(schemas, samples=3), strict=True):
        if not re.search("no value satisfies|might fit both", result.get("error", "")):
            valid += count_valid(schema, result)
    assert valid > 600


def test_valid_documents_are_allowed_in_the_usual_layouts(constrain):
    layouts = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t"}]
    texts = [[json.dumps(one, ensure_ascii=False, **how) for one in valid for how in layouts] for _, valid in CASES]
    results = constrain([schema for schema, _ in CASES], texts=texts)
    for (schema, valid), spellings, result in zip(CASES, texts, results, strict=True):
        assert all(validator(schema).is_valid(one) for one in valid), schema
        assert [one for one, allowed in zip(spellings, result["allowed"], strict=True) if not allowed] == []


def assert_same_verdicts(constrain, schemas, texts):
    for schema, result in zip(schemas, constrain(schemas, texts=[texts] * len(schemas)), strict=True):
        expected = {one for one in texts if validator(schema).is_valid(json.loads(one))}
        assert set(itertools.compress(texts, result.get("allowed", []))) == expected, (schema, result.get("error"))


def test_bounds_allow_exactly_the_numbers_between_them(constrain):
    values = [-100, -99.5, -10, -9, -1.05, -1, -0.5, 0, 0.05, 0.5, 0.55, 1, 1.05, 1.5, 9, 10, 10.01, 99, 100, 101]
    rng = random.Random(0)
    schemas = []
    for _ in range(60):
        low, high = sorted(rng.choices(values, k=2))
        bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low, rng.choice(["maximum", "exclusiveMaximum"]): high}
        schemas.append(
            {"type": rng.choice(["number", "integer"]), **dict(rng.sample(list(bounds.items()), rng.randint(1, 2)))}
        )
    assert_same_verdicts(constrain, schemas, [json.dumps(value) for value in values])


def test_patterns_allow_exactly_the_strings_that_match(constrain):
    patterns = [r"a", r"^a|b$", r"^(a|b1)*$", r"^a{2,}1?$", r"^[^a]{0,2}$", r"(^|1)a($|b)", r"^(a*)*b", r"^$", r"^\w\d"]
    patterns += [r"^(?!a$)(?=.b|1)", r"^(?:a?){2}b+?$", r"^[a-b\d][1-]$"]
    schemas = [text(pattern=one, **lengths) for one in patterns for lengths in [{}, {"minLength": 2, "maxLength": 3}]]
    words = ["".join(letters) for size in range(5) for letters in itertools.product("ab1", repeat=size)]
    assert_same_verdicts(constrain, schemas, [json.dumps(word) for word in words])


def test_a_real_model_fills_in_a_schema(quern, smollm2, tmp_path):
    schema = record({"city": text(maxLength=30), "founded": text(format="date"), "is_capital": {"type": "boolean"}})
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    row = json.dumps({"messages": [{"role": "user", "content": "Describe a city in JSON."}]})
    (tmp_path / "requests.jsonl").write_text(f"{row}\n" * 4)
    flags = ["--requests", tmp_path / "requests.jsonl", "--json-schema", tmp_path / "schema.json", "--json"]
    results = [json.loads(line) for line in quern("generate", "--model", smollm2, *flags).splitlines()]
    assert [result["finish"] for result in results] == ["stop_id"] * 4
    for result in results:
        value = parse_strictly(result["text"])
        validator(schema).validate(value)
        assert list(value) == ["city", "founded", "is_capital"]
