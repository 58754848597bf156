"""The table of built-in environments: all that the generic code knows of them."""

BUILT_IN = {
    "wordle": "tokengym.environments.wordle:Wordle",
    "function_calling": "tokengym.environments.function_calling:FunctionCalling",
    "helpdesk": "tokengym.environments.helpdesk:Helpdesk",
    "code": "tokengym.environments.code:Code",
    "math": "tokengym.environments.math:Math",
}


def usual_name(name: str) -> str:
    """A name as someone typed it in a sheet. Only a built-in one is known to be in lower case."""
    return name.strip().lower() if name.strip().lower() in BUILT_IN else name.strip()
