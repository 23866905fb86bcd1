"""Small files of each kind, and data sets that need no file."""

import csv
import io
import zipfile

import numpy as np
from PIL import Image

from fedaudit.data.dataset import Dataset

ROLES = {"label": "diagnosis", "group": "patient", "site": "hospital"}


def patient_rows():
    """A header and 24 visits of 12 patients."""
    ids = [f"{number:03}" for number in range(8, 20)]
    rows = [["patient", "hospital", "age", "weight", "smoker", "blood", "diagnosis"]]
    for visit in range(24):
        patient = visit // 2
        rows.append(
            [
                ids[patient],
                ("Köln", "Zürich")[patient // 6],
                str(30 + visit),
                "" if visit == 5 else f"{60 + 1.25 * visit:.2f}",
                ("no", "yes")[visit % 3 == 0],
                "AB"[visit % 2],
                ("benign", "malignant")[patient % 2],
            ]
        )
    return rows


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def as_excel(**sheets):
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return _saved(book.save)


def as_parquet(rows):
    import pyarrow.parquet

    table = pyarrow.table({name: values for name, *values in zip(*rows, strict=True)})
    return _saved(lambda file: pyarrow.parquet.write_table(table, file))


def as_npz(**arrays):
    return _saved(lambda file: np.savez(file, **arrays))


def as_idx(array):
    sizes = b"".join(side.to_bytes(4, "big") for side in array.shape)
    return bytes([0, 0, 0x08, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


def as_image(pixels, kind="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    return _saved(lambda file: image.save(file, kind, **options))


def as_zip(files):
    def save(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)

    return _saved(save)


def as_dicom(values, **tags):
    import pydicom

    file = pydicom.Dataset()
    file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    colours = tags.pop("PhotometricInterpretation", "MONOCHROME2")
    file.set_pixel_data(values, colours, 8 * values.itemsize, generate_instance_uid=False)
    file.update(tags)
    return _saved(lambda target: file.save_as(target, enforce_file_format=True))


def as_nifti(volume, affine=None):
    import nibabel

    return nibabel.Nifti1Image(volume, np.eye(4) if affine is None else affine).to_bytes()


def _saved(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def noise(*shape, seed=0, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype)


def pet_files(prefix=""):
    """Three cats and then three dogs, which are the images of `noise(6, 8, 8)`."""
    return {
        f"{prefix}{('cat', 'dog')[index // 3]}/{index}.png": as_image(pixels)
        for index, pixels in enumerate(noise(6, 8, 8))
    }


def label_names(dataset):
    return [dataset.class_names[label] for label in dataset.labels]


def warned(dataset, text):
    return any(text in warning for warning in dataset.warnings)


def labelled(labels, groups=None, sites=None):
    """A data set of training records alone, for sharing out."""
    labels = np.asarray(labels)
    return Dataset(
        features=np.zeros((len(labels), 1), np.float32),
        labels=labels,
        class_names=tuple(f"c{label}" for label in range(labels.max() + 1)),
        train=np.arange(len(labels)),
        test=np.arange(0),
        fingerprint="",
        groups=groups,
        sites=sites,
        site_names=() if sites is None else tuple(f"s{site}" for site in range(sites.max() + 1)),
    )
