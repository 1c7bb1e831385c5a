"""quern's Jinja against Jinja itself, as transformers sets it up."""

# ruff: noqa: E501 (a case is one line)
import json
import subprocess

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

VARIABLES = {
    "s": '  Héllo, wörld\'s "end"\n',
    "n": [3, 1, 2],
    "d": {"b": 1, "a": [True, None, 1.5, "<&>"], "items": {"é": "😀\u0001\u2028"}, "E": {}},
    "people": [{"name": "b", "age": 3, "tag": {"x": 1}}, {"name": "A", "age": 5}, {"name": "a", "age": 3}],
    "reals": [0.1, 1e16, 1e15, 1e-5, 0.0001, -0.0, 100.0, 1.7976931348623157e308, 5e-324, 12345678901234567890123],
    "nothing": None,
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 // 3
(7 // -2, -7 % 3, 7 % -3, 7 / 2, 2 ** 10, 2 ** -1, 7.5 // 2, -n[0], +2, -2 ** 2, 1e3, true + true)
(1 < 2 < 3, 3 > 2 > 2, 'a' < 'é', [1, 2] < [1, 3], (1,) <= (1, 0), 1 == 1.0, true == 1, x == y, x == none, [1] == (1,))
(not 1 in n, 5 not in n, 'a' in d, 'llo' in s, 1 in x, not not x)
(x or 0 or 'z', 1 and 2, [] and 1, 'a' if x else 'b' if n else 'c', ['a' if x])
('ab' * 2, 2 * [1], [1] + [2], (1,) + (2,), 'a' ~ 1 ~ none ~ x ~ n, '%s=%d%%' % ('a', 2), '%s' % n)
(s[3], s[-1], s[2:5], s[::-1], s[::3], s[50:], n[1:], n[::-1], n[-2:], n[5], n.0, n[:0], n[true], d[1], s[99])
(s, d, reals, nothing, ['it\'s', "a\"b'", '\\', '\x7f\xa0\u200b\U0001f600\t', '\q\101'], {1: 2, 'a': ()})
(d.b, d['a'][0], d.zzz, nothing.a, s.text, d['items'], d.E.items is defined, d.E['keys'] is defined, d.pop is defined)
(d.get('b'), d.get('q'), d.get('q', 3), d.keys() | list, d.values() | list, d.items() | list, d.items() | length)
(s.strip(), s.lstrip(), s.rstrip(), s.strip(' Hé\n'), s.strip(''), s.split(), s.split('l'), s.split('l', 1))
(s.rsplit('l', 1), s.split(none, 1), ''.split(), ''.split('a'), 'a\r\nb\n\nc\x85d\n'.splitlines(), s.split(maxsplit=0))
(s.startswith('  H'), s.endswith(('x', '\n')), s.find('w'), s.rfind('l'), s.find('q'), s.count('l'), s.index('w'), n.index(2))
(s.upper(), s.lower(), s.title(), s | title, 'éa B'.capitalize(), 'ΟΔΟΣ ΣΑ İ' | lower, 'a-b c_d' | title, 5 | upper)
(s.replace('l', 'LL'), s.replace('l', '', 2), ', '.join(['a', 'b']), 'abc'.removeprefix('a'), 'abc'.removesuffix('x'))
('{} {{{}}} {k}'.format(1, 'a', k=n), '{1}{0}'.format('a', 'b'), '%s-%s' | format(1, 2))
(d | tojson, d | tojson(indent=2), d | tojson(ensure_ascii=true, sort_keys=true), reals | tojson, s | tojson)
(d | tojson(separators=(',', ':')), d | tojson(indent='\t'), n | tojson(indent=0), {1: ()} | tojson, d | tojson(true))
(s | length, d | count, x | length, s | trim, none | trim, x | trim, n | first, n | last, [] | first, s | list, d | list)
(x | default('a'), x | default, none | default(1), '' | d('b', true), 0 | default(1, boolean=true))
(n | join, n | join(', '), people | join('/', attribute='name'), n | reverse | list, 'ab' | reverse, n | sum, n | min, n | max)
(n | sort, n | sort(reverse=true), people | sort(attribute='name'), people | sort(true, true, 'age'), d | dictsort)
(d | dictsort(true), {'a': 2, 'b': 1} | dictsort(by='value'), people | unique(attribute='name') | list, x | items | list)
(people | map(attribute='name') | map('upper') | list, people | map(attribute='zz', default=0) | list, none | map('upper') | list)
(people | selectattr('age', 'eq', 3) | list, people | rejectattr('tag') | list, n | select('odd') | list, n | reject('in', [1]) | list)
(people[:1] | selectattr('tag.x', '>', 0) | list, [0, 1, ''] | select | list, 'y' if [] | select else 'n', n | select is sequence)
('3' | int, '3.7' | int, 'x' | int, 'x' | int(5), 2.9 | int, ' 1.5 ' | float, none | float, 3 | float, -3 | abs, 1 | string)
('a\n\nb\nc' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb\n' | indent('>'), s | replace('l', 1))
('<' + ('<' | safe) + '"', ('<' | safe) ~ '<', '<' | e, '<' | e | e, (' <' | safe | trim) + '&', ('<' | safe | string) + '<')
(x is defined, x is undefined, none is none, s is string, d is mapping, true is boolean, true is number, true is integer, 1.0 is float)
(x is iterable, s is sequence, d is sequence, 1 is iterable, none is iterable, 1 is true, true is true, 0 is false, x is not none)
(2 is even, 2 is odd, 9 is divisibleby 3, 1 is eq 1, 1 is in n, false is sameas false, 0 is sameas false, range is callable)
(range(3) | list, range(1, 7, 2) | list, range(3, 0, -1) | list, dict(a=1), dict({'a': 1}, **{'b': 2}), 'a' "b", strftime_now('%Y') | length)
"""

STATEMENTS = [
    "a\n  {% if n %}\n  b\n\t{% endif %}\n c {% if n %} d {%- endif -%} \n e {{- 1 -}} f {#- g -#} h\n",
    "  {%+ if n +%}\na{% endif %}\r\n  {# b #}\nc {{ 1 }}\n  {{ 2 }}\r{# d +#}\n\n",
    "{% raw %}\n{{ a }}{% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{% if x %}a{% elif not n %}b{% elif s %}c{% else %}d{% endif %}{{ {'a': {'b': 1}} }}{{ 1, 2 }}",
    "{% for i in n %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last] }}"
    "{{ loop.length }}{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for i in n if i > 1 %}{{ loop.index }}{{ loop.last }}{% else %}a{% endfor %}{% for i in x %}{% else %}b{% endfor %}",
    "{% for i in n %}{% for j in n %}{% if j == 1 %}{% continue %}{% elif j == i %}{% break %}{% endif %}"
    "{{ j }}{% endfor %}{{ loop.index }};{% endfor %}",
    "{% for k, (a, b) in [(1, 'xy'), (2, [3, 4])] %}{{ k }}{{ a }}{{ b }}{% endfor %}{% for k in d %}{{ k }}{% endfor %}",
    "{% set a = 0 %}{% for i in n %}{{ a }}{% set a = a + i %}{{ a }}{% if i == 3 %}{% set b = 1 %}{% endif %}{{ b }}"
    "{% endfor %}{{ a }}{{ i }}{% if n %}{% set c = 2 %}{% endif %}{{ c }}",
    "{% set ns = namespace(on=true, t='') %}{% for i in n if ns.on %}{% set ns.t = ns.t + 'x' %}{% set ns.on = i != 1 %}"
    "{% endfor %}{% set u = ns.t + 'a' %}{% set v = ns.t + 'b' %}{% set ns.new = 1 %}{{ ns.t }}{{ u }}{{ v }}{{ ns.new }}",
    "{% set a, b = 1, 2 %}{% set t | trim | upper %} {{ s }} {% set a = 5 %}{% endset %}{{ a }}{{ b }}{{ t }}",
    "{% macro f(a, b=a + 1, c=none) %}{{ a }}{{ b }}{{ c }}{{ i }}{{ late }}{% endmacro %}{% set late = 'L' %}"
    "{% for i in n %}{{ f(i) }}{{ f(c=1, a=2) | length }}{% endfor %}",
    "{% macro f(k) %}{% set own = k %}{% for i in range(k) %}{{ f(k - 1) }}{{ i }}{{ loop.index }}{% endfor %}{{ own }}"
    "{% endmacro %}{{ f(3) }}",
    "{% macro box(t) %}[{{ caller(t) }}]{% endmacro %}{% for i in n %}{% call(u) box('a') %}{{ u }}{{ i }}{% endcall %}{% endfor %}",
    "{% with a = 1, b = 2 %}{{ a + b }}{% endwith %}{{ a }}{% filter upper | replace('A', 'z') %}ab{% endfilter %}",
    "{% for i in n %}{% generation %}{% set a = loop.index %}{{ a }}{% endgeneration %}{{ a }}{% endfor %}",
    "{% if x %}{{ n | no_such_filter }}{% endif %}a",
]

FAULTS = r"""
x.a
x[0]
x + 1
'a' + 1
'a' + none
[1] + (2,)
1 / 0
1 < 'a'
1 in s
none | length
n | select | length
x | tojson
n.append(1)
d.update({})
s.nonsense()
x()
range(200000)
raise_exception('no')
n | join(nonsense=1)
"""


@pytest.fixture
def ours(bin_dir, tmp_path):
    def run(source):
        (tmp_path / "templates.json").write_text(json.dumps([source]))
        (tmp_path / "variables.json").write_text(json.dumps(VARIABLES))
        command = [bin_dir / "tokenizer_driver", "jinja", tmp_path / "templates.json", tmp_path / "variables.json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)[0]

    return run


def printed(lines):
    return ["{{ " + line + " }}" for line in lines.strip().splitlines()]


@pytest.mark.parametrize("source", [*printed(EXPRESSIONS), *STATEMENTS], ids=lambda text: text[:30])
def test_same_text(ours, source):
    assert ours(source) == _compile_jinja_template(source).render(VARIABLES)


@pytest.mark.parametrize("source", printed(FAULTS))
def test_both_refuse(ours, source):
    with pytest.raises(Exception, match="."):
        _compile_jinja_template(source).render(VARIABLES)
    assert isinstance(ours(source), dict)
