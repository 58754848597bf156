"""Names the built-in environments. The rest of the generic code knows nothing else about them."""

BUILT_IN = {
    "wordle": "tokengym.environments.wordle:Wordle",
    "function_calling": "tokengym.environments.function_calling:FunctionCalling",
    "helpdesk": "tokengym.environments.helpdesk:Helpdesk",
    "code": "tokengym.environments.code:Code",
    "math": "tokengym.environments.math:Math",
}
