def fx_code(entry, graph, manifest):
    return ""
