"""What lies in a store, for tests that must show that it has not changed."""

MARKER = "chunkpoint.store"


def contents(store):
    """Every file by its key, but for the catalog, which any release may rebuild."""
    return {
        str(path.relative_to(store)): path.read_bytes()
        for path in store.rglob("*")
        if path.is_file() and not path.name.startswith("catalog.db")
    }


def marker_format(store):
    return (store / MARKER).read_bytes()[8]
