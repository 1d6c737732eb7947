"""Print shardmill/keywords.py. Editors read no running code, so they need the options spelled out."""

from shardmill.options import GROUPS

HEAD = '''"""The options' types, for editors. `make keywords` writes this from tasks/jobs/options.py."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from shardmill.tasks.query.expressions.expr import Expr'''

print(HEAD)
written = {}
for group, options in GROUPS.items():
    bases = [name for name, held in written.items() if all(option in options for option in held)]
    own = [option for option in options if not any(option in written[base] for base in bases)]
    name = f"{group.title()}Keywords"
    print(f"\n\nclass {name}({', '.join(bases) or 'TypedDict'}, total=False):")
    for option in own:
        print(f"    {option.name}: {option.annotation}".replace("'", '"'))
        print(f'    """{option.description}"""')
    if not own:
        print("    pass")
    written[name] = options
