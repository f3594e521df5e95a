"""The JSON that labeling tools export, as one flat record for each image."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from lowland.utils.messages import InputError, some

Record = dict[str, Any]
MALFORMED = KeyError, TypeError, IndexError, ValueError, AttributeError  # then it is not that tool's


def records_of_export(whole: Any) -> list[Record] | None:
    """Returns the records of a file that describes all images together, or None if no known tool wrote it."""
    for read in (_coco, _datumaro, _fiftyone, _via):
        with suppress(*MALFORMED):
            return read(whole)
    return None


def flat_record(record: Record) -> Record:
    """Returns the path and the label of a tool's record for one image. Any other record stays as it is."""
    for read in (_label_studio, _labelbox, _create_ml, _vertex, _sagemaker):
        try:
            return read(record)
        except InputError:
            raise
        except MALFORMED:
            continue
    return record


def _label(names: Iterable[str]) -> str:
    return "|".join(sorted(set(names)))


def _values_at(node: Any, keys: tuple[str, ...]) -> Iterator[Any]:
    """Yields the values of these keys, however deep they lie."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node if isinstance(node, list) else []):
        if key in keys:
            yield from value if isinstance(value, list) else [value]
        else:
            yield from _values_at(value, keys)


def _coco(whole: Any) -> list[Record]:
    names, labels = {each["id"]: each["name"] for each in whole["categories"]}, defaultdict(list)
    for each in whole.get("annotations", []):
        labels[each["image_id"]].append(names[each["category_id"]])
    return [each | {"path": each["file_name"], "label": _label(labels[each["id"]])} for each in whole["images"]]


def _datumaro(whole: Any) -> list[Record]:
    """Reads what CVAT exports."""
    names = [each["name"] for each in whole["categories"]["label"]["labels"]]
    return [
        {
            "path": item.get("image", {}).get("path") or item["id"],
            "label": _label(names[int(each["label_id"])] for each in item["annotations"]),
        }
        for item in whole["items"]
    ]


def _fiftyone(whole: Any) -> list[Record]:
    names = {str(number): name for number, name in enumerate(whole["classes"] or [])}
    labels = {key: each["label"] if isinstance(each, dict) else each for key, each in whole["labels"].items()}
    return [{"path": key, "label": names.get(label, label)} for key, label in labels.items()]


def _via(whole: Any) -> list[Record]:
    """Reads the VGG Image Annotator's. Its user names the attributes, and a single one is the label."""
    images = list(whole.get("_via_img_metadata", whole).values())
    names = {name for image in images for name in image["file_attributes"]}
    return [
        {"path": image["filename"]}
        | {"label" if len(names) == 1 else name: value for name, value in image["file_attributes"].items()}
        for image in images
    ]


def _label_studio(task: Record) -> Record:
    """Takes the annotations that were not skipped, or the one marked as ground truth, and no model's prediction."""
    done = [each for each in task["annotations"] if not each.get("was_cancelled")]
    kinds = "choices", "taxonomy", "rectanglelabels", "polygonlabels", "brushlabels", "labels"
    labels = {
        _label(each[-1] if isinstance(each, list) else each for each in _values_at(annotation, kinds))
        for annotation in [each for each in done if each.get("ground_truth")] or done
    } - {""}
    if len(labels) > 1:
        raise InputError(
            f"The annotations of {next(iter(task['data'].values()))} differ: {some(sorted(labels))}. "
            "Mark one as ground truth, or delete the others, and export again."
        )
    return task["data"] | {"label": min(labels, default="")}


def _labelbox(row: Record) -> Record:
    answers = _values_at(row["projects"], ("radio_answer", "checklist_answers"))
    return {"path": row["data_row"]["external_id"], "label": _label(each["name"] for each in answers)}


def _create_ml(image: Record) -> Record:
    names = (each if isinstance(each, str) else each["label"] for each in image["annotations"])
    return {"path": image.get("image") or image["imagefilename"], "label": _label(names)}


def _vertex(image: Record) -> Record:
    split = image.get("dataItemResourceLabels", {}).get("aiplatform.googleapis.com/ml_use")
    return {"path": image["imageGcsUri"], "label": _label(_values_at(image, ("displayName",))), "split": split}


def _sagemaker(image: Record) -> Record:
    return {"path": image["source-ref"], "label": _label(_values_at(image, ("class-name",)))}
