"""USD reading: the composed stage at its first frame, with skinning applied."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gluon_car.base.errors import FormatError
from gluon_car.base.subprocess_pool import run_in_subprocess
from gluon_car.shapes import file_access
from gluon_car.shapes.formats.parse_errors import truncate_detail, wrap_parse_errors
from gluon_car.shapes.formats.registry import import_optional_module
from gluon_car.shapes.formats.scene_graph import (
    METERS_PER_MILLIMETER,
    Primitive,
    SceneNode,
    attach_source_unit,
    flatten_scene,
)
from gluon_car.shapes.formats.usd.content import find_extras, is_geometry_only
from gluon_car.shapes.formats.usd.layers import open_layer, validate_composition_size
from gluon_car.shapes.formats.usd.materials import MaterialReader
from gluon_car.shapes.formats.usd.prims import tessellate_prim
from gluon_car.shapes.structures import ExtraAttribute, Shape, attach_metadata
from gluon_car.shapes.textures import TextureLoader


class _LoadedStage(NamedTuple):
    root: SceneNode
    up: str
    unit: float | None  # the authored meters per unit
    extras: set[ExtraAttribute]
    is_geometry_only: bool


def read_usd(path: Path, texture_loader: TextureLoader | None = None) -> Shape:
    """Read the USD file at `path`, in millimeters if it declares a unit. Raises FormatError."""
    layer_paths = file_access.get_external_dependencies(path)
    total_size = sum(map(file_access.validate_file_size, [path, *layer_paths]))
    with file_access.extract_to_disk(path, layer_paths) as disk_path:
        stage = run_in_subprocess(
            _load_stage, disk_path, bool(texture_loader), input_bytes=total_size
        )
    scale = 1 if stage.unit is None else stage.unit / METERS_PER_MILLIMETER
    shape = attach_source_unit(flatten_scene(stage.root, scale, texture_loader), stage.unit)
    return attach_metadata(
        shape, stage.up, None, stage.extras, is_geometry_only=stage.is_geometry_only
    )


def _load_stage(path: Path, with_appearance: bool) -> _LoadedStage:
    import_optional_module("usd-core", "USD", "pxr.Usd")
    from pxr import Usd, UsdGeom

    with wrap_parse_errors("USD"):
        layer = open_layer(path)
        validate_composition_size(layer)
        stage = Usd.Stage.Open(layer)
        for error in map(str, stage.GetCompositionErrors()):
            if not re.search(r"\.(mtlx|mdl)@", error):  # material files have no geometry
                raise FormatError(f"missing USD layer or prim: {truncate_detail(error)}")
        builder = _SceneBuilder(stage, path if with_appearance else None)
        has_unit = UsdGeom.StageHasAuthoredMetersPerUnit(stage)
        unit = UsdGeom.GetStageMetersPerUnit(stage) if has_unit else None
        scene = builder.build_node(stage.GetPseudoRoot())
        up = UsdGeom.GetStageUpAxis(stage).lower()
        return _LoadedStage(scene, up, unit, builder.extras, is_geometry_only(layer))


class _SceneBuilder:
    """Converts the prims of a stage to a scene graph, and collects their `extras`.

    Given the `root_path` of the stage's file, it also reads their appearance.
    """

    def __init__(self, stage: Any, root_path: Path | None) -> None:
        from pxr import Usd, UsdGeom

        self.extras: set[ExtraAttribute] = set()
        self._stage = stage
        self._time_code = Usd.TimeCode.EarliestTime()
        if stage.HasAuthoredTimeCodeRange():
            self._time_code = Usd.TimeCode(stage.GetStartTimeCode())
        self._transform_cache = UsdGeom.XformCache(self._time_code)
        self._nodes: dict[Any, SceneNode] = {}
        self._material_reader = root_path and MaterialReader(root_path, self._time_code)
        self._skins: dict[Any, tuple[Any, Any]] = {}  # skinning and skeleton queries, by prim path

    def build_node(self, root_prim: Any) -> SceneNode:
        """Return the visible geometry of the subtree at `root_prim`, in its parent's frame."""
        from pxr import Usd

        if root_prim.GetPath() in self._nodes:
            return self._nodes[root_prim.GetPath()]
        node = self._nodes[root_prim.GetPath()] = SceneNode()
        # An instancer's prototypes are often under an `over`, which the default predicate skips.
        is_concrete = root_prim.IsDefined() and not root_prim.IsAbstract()
        predicate = Usd.PrimDefaultPredicate if is_concrete else Usd.PrimIsActive
        self._add_prims(node, root_prim, root_prim, predicate, expands_instances=False)
        return node

    def _add_prims(
        self,
        node: SceneNode,
        root_prim: Any,
        start_prim: Any,
        predicate: Any,
        expands_instances: bool,
    ) -> None:
        """Add the subtree at `start_prim` to `node`, which is the node of `root_prim`."""
        from pxr import Usd, UsdGeom

        prims = iter(Usd.PrimRange(start_prim, predicate))
        for prim in prims:
            self.extras.update(find_extras(prim))
            if self._is_hidden(prim):
                prims.PruneChildren()
                continue
            if prim.GetTypeName() == "SkelRoot" and not expands_instances:
                # Each instance under it can have its own pose, so none shares a prototype's node.
                prims.PruneChildren()
                proxy_predicate = Usd.TraverseInstanceProxies(predicate)
                self._find_skins(prim, proxy_predicate)
                self._add_prims(node, root_prim, prim, proxy_predicate, expands_instances=True)
                continue
            if prim.IsInstance() and not expands_instances:
                prototype_node = self.build_node(prim.GetPrototype())
                node.add_child(prototype_node, self._compute_transform(prim, root_prim))
            if prim.IsA(UsdGeom.PointInstancer):
                prims.PruneChildren()
                for prototype, transforms in self._read_instances(UsdGeom.PointInstancer(prim)):
                    instancer_transform = self._compute_transform(prim, root_prim)
                    node.add_child(self.build_node(prototype), instancer_transform @ transforms)
            elif prim.IsA(UsdGeom.Gprim):
                self._add_geometry(node, root_prim, prim)

    def _add_geometry(self, node: SceneNode, root_prim: Any, prim: Any) -> None:
        from pxr import Vt

        geometry = tessellate_prim(prim, self._time_code, with_corners=bool(self._material_reader))
        if geometry is None:
            return
        vertices, frame_prim, appearance = geometry.vertices, prim, None
        if skin := self._skins.get(prim.GetPath()):
            skinning_query, skeleton_query = skin
            points = Vt.Vec3fArray.FromNumpy(np.ascontiguousarray(vertices, np.float32))
            matrices = skeleton_query.ComputeSkinningTransforms(self._time_code)
            if matrices and skinning_query.ComputeSkinnedPoints(matrices, points, self._time_code):
                vertices, frame_prim = np.array(points), skeleton_query.GetPrim()
        if self._material_reader:
            with (
                suppress(FormatError, OSError),
                wrap_parse_errors("USD"),
            ):  # on error, omit the color
                appearance = self._material_reader.read_appearance(prim, geometry)
        primitive = Primitive.from_arrays(vertices, geometry.faces, appearance)
        node.add_child(SceneNode([primitive]), self._compute_transform(frame_prim, root_prim))

    def _find_skins(self, skeleton_root: Any, predicate: Any) -> None:
        from pxr import UsdSkel

        skeleton_cache, root = UsdSkel.Cache(), UsdSkel.Root(skeleton_root)
        skeleton_cache.Populate(root, predicate)
        for binding in skeleton_cache.ComputeSkelBindings(root, predicate):
            skeleton_query = skeleton_cache.GetSkelQuery(binding.GetSkeleton())
            for query in binding.GetSkinningTargets():
                if skeleton_query and query.HasJointInfluences():
                    self._skins[query.GetPrim().GetPath()] = query, skeleton_query

    def _is_hidden(self, prim: Any) -> bool:
        purpose, visibility = prim.GetAttribute("purpose"), prim.GetAttribute("visibility")
        return bool(
            (purpose and purpose.Get() in ("guide", "proxy"))
            or (visibility and visibility.Get(self._time_code) == "invisible")
        )

    def _compute_transform(self, prim: Any, root_prim: Any) -> np.ndarray:
        """Return the transform (4, 4) from `prim` to the parent of `root_prim`."""
        ancestor = root_prim.GetParent() or root_prim
        return np.array(self._transform_cache.ComputeRelativeTransform(prim, ancestor)[0]).T

    def _read_instances(self, instancer: Any) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield each prototype of `instancer`, with its visible instances' transforms (N, 4, 4)."""
        transforms = instancer.ComputeInstanceTransformsAtTime(
            self._time_code, self._time_code, instancer.ExcludeProtoXform, instancer.IgnoreMask
        )
        prototype_indices = np.array(instancer.GetProtoIndicesAttr().Get(self._time_code) or [])
        if len(transforms) != len(prototype_indices):
            raise FormatError(
                f"corrupt USD point instancer {instancer.GetPath()}: expected "
                f"{len(prototype_indices):,} instance transforms, got {len(transforms):,}"
            )
        transforms = np.array(transforms).reshape(-1, 4, 4).transpose(0, 2, 1)
        is_visible = np.array(instancer.ComputeMaskAtTime(self._time_code) or [True])
        for index, prototype_path in enumerate(instancer.GetPrototypesRel().GetTargets()):
            if prototype := self._stage.GetPrimAtPath(prototype_path):
                yield prototype, transforms[(prototype_indices == index) & is_visible]
