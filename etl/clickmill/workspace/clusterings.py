"""Names the results of the clusterings in a workspace, each of which has a name of its own."""

from clickmill.workspace.layout import CLUSTERS
from clickmill.workspace.manifest import Manifest

LABELS_SUFFIX = "-labels"


def document_name(name: str) -> str:
    """Returns the path of a clustering's JSON document, which is also the name of its result."""
    return f"{CLUSTERS}/{name}.json"


def labels_name(name: str) -> str:
    """Returns the path of a clustering's folder of labels, which is a result of its own."""
    return f"{CLUSTERS}/{name}{LABELS_SUFFIX}"


def clustering_files(manifest: Manifest) -> dict[str, str]:
    """Returns the document of each clustering that the manifest records, by name in order."""
    return {
        result.removeprefix(f"{CLUSTERS}/").removesuffix(".json"): result
        for result in sorted(manifest.results)
        if result.startswith(f"{CLUSTERS}/") and result.endswith(".json")
    }


def label_folders(manifest: Manifest) -> list[str]:
    """Returns the folders of labels that the manifest records."""
    return [
        result
        for result in manifest.results
        if result.startswith(f"{CLUSTERS}/") and result.endswith(LABELS_SUFFIX)
    ]
