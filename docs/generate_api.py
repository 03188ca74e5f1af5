"""Generates api.md from the docstrings of the objects in `SECTIONS`, which defines the public API.

`make reference` runs this script.
"""

import inspect
import re
import sys
import textwrap
from collections import ChainMap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import griffe

from torchmdp.experiments.config.catalogue import ADVERSARIES, ENVIRONMENTS, LEARNERS, OBSERVATION_LEARNERS

API_PATH = Path(__file__).with_name("api.md")
MAX_SIGNATURE_LENGTH = 110
INTRODUCTION = """\
<!-- `make reference` generates this file. Edit the docstrings or docs/generate_api.py instead. -->

# API reference

The names on this page are public, as are the settings of `torchmdp list` and the [output files](outputs.md). Every
other name is internal, and may change in any release. A heading without `torchmdp` is a type that the library passes to
you or returns: its members are public, but its import path is not.

Shapes use these [axis letters](architecture.md#axes). Annotations such as `Count` and `Positive` are `int` or `float`
with a range check."""


class ApiEntry(NamedTuple):
    path: str
    """The import path. It is public unless `heading` is set."""
    member_names: str | None = None
    """The public members of a class, separated by spaces. None selects all without a leading underscore."""
    heading: str | None = None
    """Replaces `path` on the page, for a type that users receive but never import or construct."""
    has_public_constructor: bool = True


def list_entries(module_name: str, object_names: str) -> list[ApiEntry]:
    return [ApiEntry(f"{module_name}.{object_name}") for object_name in object_names.split()]


SECTIONS = {
    "Experiments": [
        *list_entries("torchmdp", "run load"),
        ApiEntry(
            "torchmdp.Results",
            "curves settings points finished optimal_value comparator output_directory "
            "at summary to_dataframe to_latex figure sweep_figure write",
            has_public_constructor=False,
        ),
        ApiEntry(
            "torchmdp.experiments.reporting.curves.Curves",
            "label point settings instances seeds episodes regret clean_regret dynamic_regret value "
            "final_comparator_regret diagnostics policy weights objective optimal_value misfit seconds engine backend "
            "is_lower_bound has_regret returns final_returns get_metric summary minus",
            heading="Curves",
        ),
        ApiEntry("torchmdp.Agent", "policy act update state_dict load_state_dict"),
    ],
    "MDPs": [
        ApiEntry(
            "torchmdp.MDP",
            "horizon states actions discount observations tensors "
            "load with_features optimal_value optimal_policy values visitation",
        ),
        ApiEntry("torchmdp.mdp.Outcomes"),
        *list_entries("torchmdp.environments", "from_gym Environment"),
        ApiEntry("torchmdp.encoder.train_encoder"),
    ],
    "Policy sets": list_entries(
        "torchmdp.builders", "random_policies all_policies greedy_policies softmax_policies perturbed_policies"
    ),
    "Learners": [
        ApiEntry(
            "torchmdp.Learner",
            "name constants paper_settings full_information uses_features takes_corruption knows_transitions "
            "init policy update diagnostics pending settle get_failure_residual estimate_element_count",
        ),
        ApiEntry("torchmdp.PolicySetLearner", "get_remaining_block_length get_episodes_per_update"),
        *list_entries("torchmdp", "Task Feedback"),
        ApiEntry(
            "torchmdp.policy_sets.visitation.ExactVisitation",
            "__len__ policy_indices dimension compute_means compute_second_moment_sum compute_products",
            heading="task.policies",
        ),
        ApiEntry("torchmdp.check_learner"),
    ],
    "Learning from observations": [
        ApiEntry("torchmdp.Dataset", "dataset contexts labels rewards noise"),
        ApiEntry(
            "torchmdp.ObservationLearner",
            "name uses_features init select_actions update diagnostics estimate_element_count",
        ),
        *list_entries("torchmdp", "ObservationTask Transitions"),
    ],
    "Adversaries": [
        ApiEntry("torchmdp.Adversary"),
        *list_entries("torchmdp.adversaries", "AdversaryContext AdversaryObservation"),
        ApiEntry(
            "torchmdp.mdp.mdp_tensors.MDPTensors",
            "successor probability loss initial allowed noisy horizon mean_loss dense_transitions replace_loss",
            heading="MDPTensors",
        ),
    ],
    "Tensor functions": [
        *list_entries("torchmdp.loops", "while_loop when scan"),
        *list_entries("torchmdp.tensors", "at indices"),
        *list_entries("torchmdp.visits", "at_visits add_at_visits"),
        ApiEntry("torchmdp.planning.greedy_policy"),
        ApiEntry("torchmdp.linear.catoni"),
        ApiEntry("torchmdp.utils.random_stream.RandomStream", "fork uniform", heading="RandomStream"),
    ],
    "Simulators": [
        ApiEntry("torchmdp.simulators.Simulator"),
        ApiEntry("torchmdp.simulators.PolicyNetworks", "module parameters policy_count of"),
        ApiEntry("torchmdp.simulators.Simulation", "simulator module features visitation"),
        ApiEntry("torchmdp.simulators.simulation.VisitationEstimate", heading="VisitationEstimate"),
    ],
    "Errors": [
        *list_entries("torchmdp", "InputError SolverError"),
        ApiEntry("torchmdp.errors.WorkerError"),
    ],
}
BUILT_IN_CLASSES = {
    "Learner": LEARNERS,
    "ObservationLearner": OBSERVATION_LEARNERS,
    "Adversary": ADVERSARIES,
    "Environment": ENVIRONMENTS,
}


@cache
def parse_module(module_name: str) -> griffe.Module:
    path = Path(inspect.getfile(sys.modules[module_name]))
    return griffe.visit(module_name, path, path.read_text(encoding="utf-8"))


def find_definition(api_entry: ApiEntry) -> griffe.Object:
    """Return the parsed definition of `api_entry`, in the module that defines it."""
    runtime_object = resolve_name(api_entry.path)
    return parse_module(runtime_object.__module__)[runtime_object.__name__]


def list_members(api_entry: ApiEntry) -> list[griffe.Object]:
    definition = find_definition(api_entry)
    if api_entry.member_names is not None:
        base_members = [
            definition.module[base.name].members
            for base in getattr(definition, "bases", ())
            if str(base).startswith("_")
        ]
        members = ChainMap(definition.members, *base_members)
        return [members[member_name] for member_name in api_entry.member_names.split()]
    return [member for member_name, member in definition.members.items() if not member_name.startswith("_")]


def list_undocumented_names() -> list[str]:
    undocumented_names = []
    for api_entry in (api_entry for api_entries in SECTIONS.values() for api_entry in api_entries):
        undocumented_names += [
            definition.path
            for definition in (find_definition(api_entry), *list_members(api_entry))
            if not definition.docstring
        ]
    built_in_classes = (
        built_in_class for classes_by_name in BUILT_IN_CLASSES.values() for built_in_class in classes_by_name.values()
    )
    return undocumented_names + [
        built_in_class.__name__ for built_in_class in built_in_classes if not built_in_class.__doc__
    ]


def format_docstring(definition: griffe.Object) -> str:
    """Return the docstring as Markdown: the entries of a section such as `Args:` become list items."""
    markdown_text = definition.docstring.value if definition.docstring else ""
    markdown_text = re.sub(r"^(\w+:)\n(?= {4})", r"\1\n\n", markdown_text, flags=re.MULTILINE)
    markdown_text = re.sub(r"^ {4}(\*{0,2}\w+(?:, \w+)*):", r"- `\1`:", markdown_text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", markdown_text, flags=re.MULTILINE)


def format_parameters(function: griffe.Function) -> list[str]:
    formatted_parameters = []
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind is griffe.ParameterKind.keyword_only and not any(
            parameter_text.startswith("*") for parameter_text in formatted_parameters
        ):
            formatted_parameters.append("*")
        variadic_prefix = {"var_positional": "*", "var_keyword": "**"}.get(parameter.kind.name, "")
        annotation = re.sub(r"^InstanceOf\[(.*)\]$", r"\1", str(parameter.annotation))
        default_suffix = "" if variadic_prefix or parameter.default is None else f" = {parameter.default}"
        formatted_parameters.append(f"{variadic_prefix}{parameter.name}: {annotation}{default_suffix}")
    return formatted_parameters


def format_signature(function_name: str, function: griffe.Function, max_length: int = sys.maxsize) -> str:
    """Return the signature on one line, or with one line for each parameter if it exceeds `max_length`."""
    formatted_parameters = format_parameters(function)
    return_type = "" if function.name == "__init__" else f" -> {function.returns}"
    if len(signature := f"{function_name}({', '.join(formatted_parameters)}){return_type}") <= max_length:
        return signature
    return "\n".join(
        [f"{function_name}(", *(f"    {parameter}," for parameter in formatted_parameters), f"){return_type}"]
    )


def format_member(member: griffe.Object) -> str:
    declaration = member.name
    if member.is_function:
        declaration = format_signature(member.name, member)
    else:
        declaration += "" if member.annotation is None else f": {member.annotation}"
        # griffe represents a literal as a string, and any other value as an expression.
        has_literal_default = "class-attribute" in member.labels and isinstance(member.value, str)
        declaration += f" = {member.value}" if has_literal_default else ""
    label_suffix = "".join(
        f" ({label})" for label in ("abstractmethod", "classmethod", "staticmethod") if label in member.labels
    )
    return f"- `{declaration}`{label_suffix}\n\n{textwrap.indent(format_docstring(member), '  ')}".rstrip()


def format_entry(api_entry: ApiEntry) -> Iterator[str]:
    """Yield the paragraphs that document `api_entry`."""
    definition = find_definition(api_entry)
    yield f"### {api_entry.heading or api_entry.path}"
    function = definition if definition.is_function else definition.members.get("__init__")
    if function and not api_entry.heading and api_entry.has_public_constructor:
        yield f"```text\n{format_signature(definition.name, function, MAX_SIGNATURE_LENGTH)}\n```"
    yield format_docstring(definition)
    if members := list_members(api_entry):
        yield "Members:"
        yield from map(format_member, members)


def find_public_path(built_in_class: type) -> str:
    """Return the import path of `built_in_class` in its subpackage, such as torchmdp.tabular.UCBVI."""
    path = ".".join([*built_in_class.__module__.split(".")[:2], built_in_class.__name__])
    assert resolve_name(path) is built_in_class, f"{path} does not resolve to {built_in_class}"
    return path


def format_class_table(category: str, classes_by_name: dict[str, type]) -> str:
    table_rows = [f"| {category} | Class | Description |", "|---|---|---|"]
    for registered_name, built_in_class in classes_by_name.items():
        summary_line = (built_in_class.__doc__ or "").partition("\n")[0].replace("|", r"\|")
        table_rows.append(f"| `{registered_name}` | `{find_public_path(built_in_class)}` | {summary_line} |")
    return "\n".join(table_rows)


def format_api_reference() -> str:
    paragraphs = [INTRODUCTION]
    for section_title, api_entries in SECTIONS.items():
        paragraphs += [
            f"## {section_title}",
            *(paragraph for api_entry in api_entries for paragraph in format_entry(api_entry)),
        ]
    paragraphs += ["## Built-in classes", "Each accepts the settings of `torchmdp list` as keyword arguments."]
    paragraphs += [
        format_class_table(category, classes_by_name) for category, classes_by_name in BUILT_IN_CLASSES.items()
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    API_PATH.write_text(format_api_reference(), encoding="utf-8")
