"""What the manual points at exists: pages, headings and public names."""

import functools
import inspect
import re

import pytest

import restride as rs
from tests.docs.pages import PAGES, prose_of, text_of
from tests.support.processes import ROOT


def links_in(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose_of(page)))


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"\]\(.*?\)|[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md"]:
        for file, anchor in links_in(page):
            target = (ROOT / page).parent / file if file else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{page}: {file}#{anchor}")
    assert not broken


def test_the_readme_lists_every_page():
    assert set(PAGES) - {file for file, _ in links_in("README.md")} == {"README.md"}


def public_names():
    for prefix, module in {"rs": rs, "rs.opencl": rs.opencl, "rs.weights": rs.weights}.items():
        for name in module.__all__:
            yield f"{prefix}.{name}"
            if inspect.isclass(value := getattr(module, name)):
                members = {*vars(value), *inspect.get_annotations(value), *getattr(value, "_fields", ())}
                yield from (f"{prefix}.{name}.{member}" for member in members if not member.startswith("_"))


def documented_names():
    """Each with its parameters, where the page gives them."""
    return dict(re.findall(r"`(rs\.[\w.]+)(\(.*?\))?`", text_of("docs/api.md")))


def test_the_api_page_has_every_public_name_and_no_other():
    assert set(documented_names()) - {"rs.Plan.__call__"} == set(public_names())


@pytest.mark.parametrize("name", [name for name, parameters in documented_names().items() if parameters])
def test_the_api_page_gives_the_true_parameters(name):
    signature = inspect.signature(functools.reduce(getattr, name.split(".")[1:], rs))
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    assert documented_names()[name] == str(inspect.Signature(parameters))
