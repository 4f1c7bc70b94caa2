"""Varied JSON Schemas, each with a value that follows it. They lean on what grammars tend to get wrong."""

import random

TEXTS = ["a", "two\nlines", 'say "hi"', "C:\\dir", "naïve 😀", "tab\there", "https://a.example/b?c=1", "a b"]
# Each is a pattern, and strings that have it.
PATTERNS = [
    ("^https://", ["https://a.example/b"]),
    (r"\.py$", ["src/a.py"]),
    ("^.+$", ['say "hi"', "C:\\dir"]),
    ("^[^,]*$", ["two\nlines"]),
    (r"^\p{L}+$", ["Åse"]),
    (r"\bcat\b", ["a cat sat"]),
    (r"^(?!x)\w+$", ["a_1"]),
    (r"^(a)\1$", ["aa"]),
    ("^a|b$", ["ax", "xb"]),
    (r"^\S+\s\S+$", ["a\tb"]),
    ("^[ -~]+$", ['"\\']),
    (r"^a+?$", ["aaa"]),
    (r"^\d{4}$", ["2026"]),
    (r"^[A-Z]{2}-\d+(?:\.\d{1,2})?$", ["AB-12", "AB-1.50"]),
    (r"^(on|off|)\/[\w.\-]*$", ["/", "on/a-b.c_d"]),
    (r"^[-a\]+]\(\+\) \$$", ["](+) $", "-(+) $"]),
]
FORMATS = {
    "date": "2024-02-29",
    "time": "23:59:59.123456+01:00",
    "date-time": "2024-02-29T00:00:00Z",
    "uuid": "123E4567-e89b-12d3-a456-426614174000",
    "email": "josé@a.example",
    "uri": "https://a.example/é",
    "path": "a/b",
}
NUMBERS = [0.1234567, 1e-9, 2.5e30, -0.30000000000000004, 7]
INTEGERS = [0, 7, -12, 100, 1999, 2**53 - 1, 1234567890123456789, -(2**63)]


def cases(count, seed=0):
    """So many pairs of an object's schema and such an object."""
    rng = random.Random(seed)
    for _ in range(count):
        maker = _Maker(rng)
        schema, value = maker.object(0, least=1)
        yield schema | ({"$defs": maker.definitions} if maker.definitions else {}), value


class _Maker:
    def __init__(self, rng):
        self.rng, self.definitions = rng, {}

    def some(self, **keywords):
        return {name: value for name, value in keywords.items() if self.rng.random() < 0.5}

    def any(self, depth):
        flat = [self.text, self.text, self.pattern, self.format, self.number, self.integer, self.choice]
        nested = [self.object, self.array, self.tuple, self.union, self.reference, self.free]
        return self.rng.choice(flat + nested * (depth < 3))(depth + 1)

    def text(self, _):
        value = self.rng.choice(TEXTS)
        limit = self.rng.choice([len(value), 255, 1000, 100_000])
        return {"type": "string", **self.some(minLength=1, maxLength=limit, description="A text.")}, value

    def pattern(self, _):
        pattern, values = self.rng.choice(PATTERNS)
        return {"type": "string", "pattern": pattern, **self.some(minLength=1)}, self.rng.choice(values)

    def format(self, _):
        name = self.rng.choice(list(FORMATS))
        return {"type": "string", "format": name}, FORMATS[name]

    def number(self, _):
        value = self.rng.choice(NUMBERS)
        return {"type": "number", **self.some(minimum=min(value, 0), exclusiveMaximum=abs(value) * 2)}, value

    def integer(self, _):
        value, gap = self.rng.choice(INTEGERS), self.rng.choice([0, 1, 93, 10**6])
        bounds = self.rng.choice(
            [
                {"minimum": value - gap, "maximum": value + gap},
                {"exclusiveMinimum": value - gap - 1, "exclusiveMaximum": value + gap + 1},
                {"minimum": -(2**70) - 0.5, "maximum": 2**64 - 1, "multipleOf": 1},
            ]
        )
        return {"type": "integer", **self.some(**bounds)}, value

    def choice(self, _):
        values = self.rng.sample([*TEXTS, 1, 0.5, 2.0, 1e30, 2**64, True, None, [1, 2], {"a": 1}], 3)
        return self.rng.choice([{"enum": values}, {"const": values[0]}]), values[0]

    def free(self, _):
        return self.rng.choice(
            [
                ({}, [1, {"a": None}]),
                (True, 5),
                ({"type": "object", "properties": {}}, {"a": 1}),
                ({"type": "object", "required": ["z"]}, {"z": "a"}),
                ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1, "b": 2}),
                (
                    {"type": "object", "patternProperties": {"^x": {}}, "additionalProperties": False},
                    {"x1": 1},
                ),
                ({"type": "array", "minItems": 1, "uniqueItems": True}, [1, "a"]),
                ({"properties": {"a": {"type": "integer"}}}, 3),
                ({"not": {"type": "string"}}, False),
            ]
        )

    def object(self, depth, least=0):
        keys = sorted(
            self.rng.sample(["a", "default", "description", "file_path", "type"], self.rng.randint(least, 3))
        )
        members = {key: self.any(depth) for key in keys}
        required = [key for key in keys if self.rng.random() < 0.6]
        value = {key: members[key][1] for key in keys if key in required or self.rng.random() < 0.7}
        properties = {key: schema for key, (schema, _) in members.items()} | self.some(unused=False)
        schema = {"type": "object", "properties": properties, "required": required}
        schema |= self.some(additionalProperties=self.rng.random() < 0.3)
        return schema, value | (self.some(zone=1) if schema.get("additionalProperties", True) else {})

    def array(self, depth):
        (schema, item), count = self.any(depth), self.rng.randint(0, 3)
        counts = self.some(minItems=count, maxItems=self.rng.choice([count, 1000, 10**6]))
        return {"type": "array", "items": schema, **counts}, [item] * count

    def tuple(self, depth):
        schemas, values = zip(self.any(depth), self.any(depth), strict=True)
        schema = {"type": "array", "prefixItems": list(schemas), **self.some(items=False)}
        return schema, [*values, *([] if "items" in schema else [9])][: self.rng.randint(1, 3)]

    def union(self, depth):
        schema, value = self.any(depth)
        return self.rng.choice(
            [
                ({"anyOf": [self.any(depth)[0], schema]}, value),
                ({"anyOf": [schema, {"type": "null"}]}, None),
                ({"oneOf": [schema, {"const": "other"}]}, value),
                ({"allOf": [schema, {"description": "Both."}]}, value),
                ({"type": ["string", "null"], "minLength": 1}, self.rng.choice([None, *TEXTS])),
            ]
        )

    def reference(self, depth):
        schema, value = self.any(depth)
        self.definitions[name := f"a/{len(self.definitions)}"[self.rng.choice([0, 2]) :]] = schema
        return {"$ref": f"#/$defs/{name.replace('/', '~1')}"}, value
