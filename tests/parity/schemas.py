"""Schemas for test_json_schema.py, each with valid documents. Many are as pydantic, zod and OpenAI's API write them."""

import random


def record(properties, optional=(), **keywords):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, **keywords}


def text(**keywords):
    return {"type": "string", **keywords}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


INTEGER, NUMBER, BOOLEAN, NULL = ({"type": name} for name in ["integer", "number", "boolean", "null"])
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
PETS = {
    "Cat": record({"lives": INTEGER, "kind": {"const": "cat", "default": "cat"}}, ["kind"], title="Cat"),
    "Dog": record({"lives": INTEGER, "kind": {"const": "dog", "default": "dog"}}, ["kind"], title="Dog"),
}
EXPRESSION = {
    "oneOf": [
        NUMBER,
        *(record({"args": array(ref("E"), maxItems=2), "op": {"const": op}}) for op in ["add", "mul"]),
    ]
}

CASES = [
    (True, [None, [1, {"a": [True, "x"]}], -1.5e-07, "", {"": {"": 1}}]),
    ({}, [{"a": 1, "b": {"a": 2}, "ab": [{"a": 1}, {"a": 1}]}]),
    ({"type": "object"}, [{}, {"é": 1, 'q"': 2, "\n": 3}]),
    ({"type": ["string", "null", "integer"]}, ["é😀\u0001\\/", None, -12]),
    (text(minLength=3, maxLength=5), ["abc", "😀😀😀😀😀", "\n\n\n", "語語語語"]),
    (text(minLength=30, maxLength=400), ["a word " * 5, "é" * 400]),
    (text(maxLength=0), [""]),
    (text(pattern="^[a-z ]{2,20}$"), ["the mill grinds corn"]),
    (array(text(pattern="^.+$", maxLength=12), maxItems=3), [["a", "twelve chars"]]),
    (text(pattern=r"^[A-Z]{2}-\d{3,5}(/[a-f]+)?$"), ["AB-123", "ZZ-12345/fa"]),
    (text(pattern=r"^(ab|cde)+$", minLength=7, maxLength=8), ["ababcde", "abababab", "cdecdeab"]),
    (text(pattern=r"^[^\w\s]\S\D\W.$"), ["-é€ 語"]),
    (text(pattern=r'^["\\\x00-\x1f]{2,6}$'), ['"\\\n\x01\x1f']),
    (text(pattern=r"^[α-ω一-龥😀-😏]{1,4}$"), ["α一😏"]),
    (text(pattern=r"\d|^x", maxLength=6), ["ab1cd", "xyz"]),
    (text(pattern=r"^(?=.*\d)(?=.*[A-Z])[A-Za-z\d]{4,8}$"), ["abC1"]),
    (text(pattern=ZOD_EMAIL, format="email"), ["a.b+c@mill.example.org"]),
    ({"anyOf": [NUMBER, text(pattern=PYDANTIC_DECIMAL)]}, [1.25, "-0.50"]),
    (text(format="date"), ["2024-02-29", "2000-02-29", "0001-12-31"]),
    (text(format="date", pattern="-02-29"), ["1600-02-29"]),
    (text(format="time"), ["23:59:59Z", "00:00:00.125+05:30"]),
    (text(format="date-time"), ["1999-12-31T23:59:59-08:00"]),
    (text(format="uuid"), ["123e4567-e89b-12d3-a456-426614174000"]),
    (text(format="ipv4"), ["255.0.10.199"]),
    (text(format="ipv6"), ["::", "::1", "fe80::1:2", "1:2:3:4:5:6:7:8", "1:2:3:4:5:6:7::"]),
    (text(format="uri"), ["https://example.org:8080/a/b%20c?d=e#f"]),
    (text(format="hostname"), ["localhost", "a-1.example.org"]),
    (text(format="duration"), ["P1Y2M3DT4H5M6S", "PT30M", "P2W"]),
    (INTEGER | {"minimum": -17, "exclusiveMaximum": 230}, [-17, 0, 99, 229]),
    (INTEGER | {"minimum": 0.5, "maximum": 2.5}, [1, 2]),
    (INTEGER | {"minimum": -9007199254740991, "maximum": 9007199254740991}, [9007199254740991]),
    (INTEGER | {"exclusiveMinimum": 2**64 - 3, "maximum": 2**64 - 1}, [2**64 - 2]),
    (INTEGER | {"multipleOf": 7, "minimum": -50, "maximum": 1000}, [-49, 0, 994]),
    (NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1}, [0.5, 0.001, 0.9999999999999999]),
    (NUMBER | {"exclusiveMinimum": 0.999999999999999, "exclusiveMaximum": 1}, [0.9999999999999995]),
    (NUMBER | {"minimum": -273.15, "maximum": -0.25}, [-273.15, -1, -0.25]),
    (NUMBER | {"minimum": 1e-30, "maximum": 2e-30}, []),
    (NUMBER | {"exclusiveMinimum": 1e23}, [2 * 10**23]),
    ({"enum": ["red", "re", 'é"\n', 1, 10, 1.5, None, True, [1, "a"], {"k": {}}]}, ["re", 1, 10, [1, "a"], {"k": {}}]),
    ({"enum": ["a", "bb", "ccc", 4, 40], "minLength": 2, "maximum": 10}, ["bb", 4]),
    ({"const": {"b": [1, 2], "a": None}}, [{"b": [1, 2], "a": None}]),
    (array(INTEGER, minItems=2, maxItems=4), [[1, 2], [1, 2, 3, 4]]),
    (array(False, prefixItems=[text(), BOOLEAN, NULL], minItems=1), [["a"], ["a", True, None]]),
    (array(BOOLEAN, prefixItems=[NULL], minItems=3), [[None, True, False, True]]),
    (record({"z": text(), "a": INTEGER, "ab": NULL, "m": BOOLEAN}, ["z", "ab", "m"]), [{"a": 1}, {"a": 1, "m": True}]),
    (record({"a": INTEGER, "no": False}, ["no"], additionalProperties=BOOLEAN), [{"a": 1, "n": True, "aa": False}]),
    ({"type": "object", "propertyNames": text(), "additionalProperties": NULL, "required": ["k"]}, [{"k": None}]),
    (record({"name": text(), "children": array({"$ref": "#"}, maxItems=2)}), [{"name": "a", "children": []}]),
    (
        {"$defs": {"Node": record({"next": {"anyOf": [ref("Node"), NULL]}}, additionalProperties=False)}} | ref("Node"),
        [{"next": {"next": None}}],
    ),
    (
        {"$defs": PETS, "oneOf": [ref("Cat"), ref("Dog")], "discriminator": {"propertyName": "kind"}},
        [{"lives": 9, "kind": "cat"}, {"lives": 1, "kind": "dog"}],
    ),
    ({"$defs": {"E": EXPRESSION}} | ref("E"), [{"args": [1, {"args": [], "op": "add"}], "op": "mul"}]),
    (
        {"allOf": [record({"a": NUMBER | {"minimum": 3}}), record({"b": text(), "a": INTEGER | {"maximum": 5}})]},
        [{"a": 4, "b": ""}],
    ),
    (
        record({"a": NULL, "b": NULL}, ["a", "b"], anyOf=[{"required": ["a"]}, {"required": ["b"]}]),
        [{"a": None}, {"b": None}, {"a": None, "b": None}],
    ),
]

RANDOM_LEAVES = [schema for schema, _ in CASES if "$ref" not in str(schema)]


def random_schema(rng: random.Random, depth: int = 3):
    """Keywords in combinations that nobody would write. It may be unsatisfiable, or have a oneOf that overlaps."""

    def inner():
        return random_schema(rng, depth - 1)

    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    def name():
        return rng.choice(["a", "ab", "b", "", "é", '"'])

    def bound():
        return round(rng.uniform(-1, 1) * 10 ** rng.randint(-1, 3), rng.randint(0, 3))

    choices = {
        "type": lambda: sorted(set(some(lambda: rng.choice(["integer", "number", "string", "array", "object"])))),
        "properties": lambda: {key: inner() for key in some(name)},
        "required": lambda: sorted(set(some(name))),
        "additionalProperties": lambda: rng.choice([False, inner()]),
        "items": inner,
        "prefixItems": lambda: some(inner),
        **{key: lambda: some(inner) for key in ["anyOf", "oneOf", "allOf"]},
        **{key: lambda: rng.randint(0, 3) for key in ["minItems", "maxItems", "minLength", "maxLength"]},
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound),
    }
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(RANDOM_LEAVES)
    return {key: choices[key]() for key in rng.sample(sorted(choices), rng.randint(1, 5))}
