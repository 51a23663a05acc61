"""Counts of the files in unsupported formats, and advice on converting those that hold shapes."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from gluon_car.base.errors import format_list
from gluon_car.shapes.formats.registry import get_format_suffix

SLICED_3MF_SUFFIX = ".gcode.3mf"
SLICED_3MF_ADVICE = "save the project from the slicer, since sliced G-code has no mesh"
_SUFFIXES_BY_ADVICE = {
    SLICED_3MF_ADVICE: SLICED_3MF_SUFFIX,
    "open the project in its slicer and export STL": (
        ".lys .lyt .chitubox .ctp .form .pwscene .fpp .factory .cxprj .idea"
    ),
    "export STL from the slicer's project, since sliced layers have no mesh": (
        ".ctb .cbddlp .photon .photons .goo .prz .sl1 .sl1s .cxdlp .cxdlpv4 .cws .fdg .phz .pws "
        ".pw0 .pwx .pwma .pwmb .pwmo .pwms .pwmx .pm3 .pm3m .pm4n .pm5 .pm5s .pm7 .pwsz"
    ),
    "export STL from the slicer's project, since G-code has no mesh": (
        ".gcode .bgcode .gco .ufp .gx .makerbot"
    ),
    "export STEP or STL from the CAD program": (
        ".sldprt .sldasm .ipt .iam .f3d .f3z .catpart .catproduct .cgr .3dxml .prt .asm .par .psm "
        ".x_t .x_b .sat .sab .jt .3dm .dwg .dxf .dgn .rvt .rfa .scdoc .shapr"
    ),
    "open in FreeCAD and export STEP": ".fcstd .iges .igs .brep .ifc",
    "run `openscad -o part.stl part.scad`": ".scad",
    "export glTF or OBJ from the program that made them": (
        ".blend .max .ma .mb .c4d .skp .ztl .zpr .lwo .lxo .hip .vox .bbmodel .pmx .mdl .x"
    ),
    "open in Blender or MeshLab and export glTF or PLY": ".abc .wrl .vrml .x3d .u3d .drc .ctm",
    "open in a slicer and export 3MF": ".amf",
    "open in ParaView and save the surface as PLY": ".vtk .vtp .vtu .msh",
    "open in CloudCompare and save as LAZ or PLY": ".e57 .ptx .fls .rcp .rcs",
    "export PLY from the splat editor": ".splat .ksplat .spz",
    "save each cloud as a .npy file": ".h5 .hdf5 .npz",
    "change the extension to .zip": ".kmz .zae",
    "extract the archive": ".zip .7z .rar .tar .tgz .bz2 .xz .zst .stpz .unitypackage",
}
_ADVICE_BY_SUFFIX = {
    suffix: advice
    for advice, suffixes in _SUFFIXES_BY_ADVICE.items()
    for suffix in suffixes.split()
}
_MAX_LISTED_SUFFIXES = 12  # a suffix that has conversion advice is always listed


@dataclass
class UnsupportedFiles:
    """The paths and counts of skipped files. An instance with no files is falsy."""

    counts: Counter[str] = field(default_factory=Counter)  # by extension; "" for none
    paths: list[Path] = field(default_factory=list, compare=False, repr=False)

    def __bool__(self) -> bool:
        return bool(self.counts)

    def add(self, path: Path) -> None:
        """Record `path`, and count it under its extension."""
        self.paths.append(path)
        suffix = get_extension(path)
        self.counts[suffix if suffix.isprintable() else ""] += 1

    def list_conversion_advice(self) -> list[str]:
        """Return one sentence for each conversion that applies to the counted extensions."""
        suffixes_by_advice = defaultdict(list)
        for suffix in self._sort_suffixes():
            if advice := _ADVICE_BY_SUFFIX.get(suffix):
                suffixes_by_advice[advice].append(suffix)
        return [
            f"To use {', '.join(suffixes)}: {advice}."
            for advice, suffixes in suffixes_by_advice.items()
        ]

    def format_summary(self) -> str:
        """Return one line of counts by extension, followed by the conversion advice."""
        listed_suffixes = [
            suffix
            for rank, suffix in enumerate(self._sort_suffixes())
            if rank < _MAX_LISTED_SUFFIXES or suffix in _ADVICE_BY_SUFFIX
        ]
        phrases = [
            f"{self.counts[suffix]:,} {suffix or 'with no extension'}" for suffix in listed_suffixes
        ]
        file_count = self.counts.total()
        if unlisted_count := file_count - sum(self.counts[suffix] for suffix in listed_suffixes):
            phrases.append(f"{unlisted_count:,} with other extensions")
        noun = "file" if file_count == 1 else "files"
        advice = format_list(self.list_conversion_advice())
        return f"Skipped {file_count:,} unsupported {noun}: {', '.join(phrases)}.{advice}"

    def _sort_suffixes(self) -> list[str]:
        """Return the counted extensions, the most frequent first."""
        return sorted(self.counts, key=lambda suffix: (-self.counts[suffix], suffix))


def get_extension(path: Path) -> str:
    """Return the lowercase extension of the unsupported file `path`: `.prt` for `a.prt.3`."""
    suffix = get_format_suffix(path) or path.suffix.lower()
    if suffix == ".3mf":  # the only unsupported kind
        return SLICED_3MF_SUFFIX
    inner_suffix = Path(path.stem).suffix.lower()
    return inner_suffix if suffix[1:].isdigit() and inner_suffix in _ADVICE_BY_SUFFIX else suffix


def get_conversion_advice(path: Path) -> str | None:
    """Return how to convert `path` to a supported format, or None if its extension is unknown."""
    return _ADVICE_BY_SUFFIX.get(get_extension(path))
