"""Every threshold that can change the result of a surface comparison.

Each comment gives the unit in brackets, the meaning, and then the evidence:

    Derived:    the value follows from the stated geometry or arithmetic.
    Test:       the named test in tests/geometry fails at the stated other value.
    Empirical.  Supported only by the tests and `benchmarks.comparison` as a whole.

A diameter is `PreparedSurface.diameter`, a tolerance is the result of `compute_pair_tolerance`, and
a quantization error is `PreparedSurface.quantization_error`. Guards against division by zero, and
the step sizes of finite differences and root finding, stay beside their code.

Read these values as module attributes, and pass them to Numba kernels as arguments: the on-disk
kernel cache would freeze a global.
"""

import math

from gluon_car.base.hashing import compute_fingerprint


def compute_tolerances_fingerprint() -> str:
    """Return a hex digest of all thresholds, for the key of the comparison cache."""
    return compute_fingerprint({name: value for name, value in globals().items() if name.isupper()})


# Coincidence

SURFACE_TOLERANCE = 2e-5  # [diameters] Surfaces this close coincide. Empirical.
# [thicknesses] Replaces SURFACE_TOLERANCE where it is smaller. Empirical.
THICKNESS_TOLERANCE = 1e-3
# [relative volume] Moving the vertices by SURFACE_TOLERANCE changes it by less than this.
WINDING_VOLUME_TOLERANCE = 4 * SURFACE_TOLERANCE
# [diameters] The cap, however coarsely the files are quantized. Empirical.
MAX_PAIR_TOLERANCE = 1e-3
WELD_GRID_STEP = 2.0**-24  # [max coordinates] Weld grid. Derived: float32 has 24 significant bits.
# [ratio] A needle's minimum length over its height. Test: test_needle_face_is_ignored fails at
# 1e30.
NEEDLE_ASPECT_RATIO = 100
# [quantization errors] A needle's maximum height. Derived: its apex and its base can each move by
# one error.
NEEDLE_QUANTIZATION_FACTOR = 2
NEEDLE_TOLERANCE_FRACTION = 0.5  # [surface tolerances] A second limit on that height. Empirical.
# [ratio] Of two sizes, within which a file with no unit is assumed to have an export's. Derived:
# under half of the step from centimeters to millimeters, on a log scale.
ASSUMED_UNIT_SIZE_RATIO = 3

# Coordinate quantization

MIN_QUANTIZATION_ERROR = 1e-6  # [diameters] Covers float32 and a few transforms. Empirical.
# [diameters] A coarser step is not quantization. Test:
# test_quantization_is_detected_from_digits_but_not_from_design_grid fails at 0.
MAX_QUANTIZATION_STEP = 1e-3
# [diameters] The same, for a possible design grid. Test:
# test_quantization_is_detected_from_digits_but_not_from_design_grid fails at 1e-3.
MAX_QUANTIZATION_STEP_ON_GRID = 1e-4
GRID_AXIS_ALIGNED_FRACTION = 0.8  # [of faces] More suggests a design grid. Empirical.
GRID_AXIS_ALIGNED_FRACTION_FEW_VALUES = 0.1  # [of faces] The same, for few values. Empirical.
GRID_FEW_VALUE_COUNT = 200  # [values] Fewer may have been typed by hand. Empirical.
AXIS_ALIGNED_COSINE = 0.99999  # [cosine] Of an axis-aligned normal. Empirical.
QUANTIZATION_SAMPLE_COUNT = 3000  # [count] Vertices or faces examined. Empirical.
FLOAT32_RESIDUAL = 1 / 16  # [float32 steps] Allows float32 written as text. Empirical.
DECIMAL_RESIDUAL = 0.07  # [decimal steps] Allows text later stored as float32. Empirical.
MIN_DIGIT_COUNT, MAX_DIGIT_COUNT = 2, 12  # [significant digits] The range tested. Empirical.
# [values] Must use the last digit; a designed 60.1 is not rounding. Empirical.
MIN_LAST_DIGIT_COUNT = 10

# Moment prefilter

MOMENT_ERROR_DIFFERENCE_WEIGHT = 0.8  # [weight] Of the tessellation errors' difference. Empirical.
MOMENT_ERROR_SUM_WEIGHT = 0.12  # [weight] Of their sum. Empirical.
SIMILAR_MOMENT_ERROR_SUM_WEIGHT = 0.02  # [weight] The same, at similar vertex counts. Empirical.
MOMENT_QUANTIZATION_WEIGHT = 8  # [weight] Of the quantization errors. Empirical.
MIN_MOMENT_TOLERANCE = 1e-4  # [relative] Always allowed. Empirical.
ANGLE_AREA_ERROR_WEIGHT = 1 / 8  # [per radian²] A facet's relative area error. Empirical.

# Sample points

AREA_SAMPLE_COUNT = 1024  # [samples] Drawn by area, for verification. Empirical.
SAMPLES_PER_STRATUM = 192  # [samples] Drawn by area, face and vertex, for ICP. Empirical.
BOUNDARY_SAMPLE_OFFSET = 4  # [tolerances] From an open boundary. Empirical.
BOUNDARY_SAMPLE_CLEARANCE = 2  # [tolerances] A closer face indicates a crack. Empirical.
VERIFICATION_BLOCK_SIZE = 8000  # [samples] The first failing block gives the outlier. Empirical.
MAX_VERIFICATION_BLOCKS = 16  # [blocks] For each surface. Empirical.

# Facets and chord errors

MAX_PLANE_ERROR_GAIN = 16  # [quantization errors] Cap on a facet's flatness error. Empirical.
MIN_HEIGHT_FOR_NORMAL = 8  # [quantization errors] A thinner triangle has no normal. Empirical.
# [radians] A sharper edge is a crease. Derived: a 10-gon (36°) may be a circle, and a 9-gon (40°)
# or an octagon may not.
CREASE_ANGLE = math.radians(37)
# [diameters] The cap on any chord error. Derived: a disc has (1 - cos(π/n))/2, which is 0.0096 for
# 16 sides (may be round) and 0.017 for 12 (designed). Test:
# test_other_tessellation_is_remeshed_in_both_orders fails at 0.001.
MAX_CHORD_ERROR = 0.012
CHORD_ERROR_MARGIN = 1.5  # [factor] On each estimate, for uneven facets. Empirical.
# [weight] Of the second curvature's chord error. Derived: exact for equilateral triangles on a
# sphere.
MINOR_CURVATURE_WEIGHT = 3
MAX_NEIGHBOR_ERROR_RATIO = 1.3  # [ratio] Of a facet's chord error to its neighbors'. Empirical.
FLAT_WIDTH_RATIO = 4.0  # [ratio] A facet this much wider than the next is flat. Empirical.
DOUBLE_CURVATURE_RATIO = 0.1  # [ratio] Of the minor to the major chord error. Empirical.
MIN_BISECTOR_COHERENCE = 0.9  # [squared length] A shorter mean bisector is a saddle. Empirical.
VERTEX_TOLERANCE_DIVISOR = 20  # [ratio] Chord error over an on-surface vertex's error. Empirical.
FREE_FORM_VERTEX_TOLERANCE = 0.5  # [chord errors] Vertex error on a doubly curved facet. Empirical.
MAX_FREE_FORM_VERTEX_TOLERANCE = 1e-3  # [diameters] The cap on that. Empirical.

# Interrupted cylinders

CYLINDER_MAX_ATTEMPTS = 12  # [count] Seed ridges tried. Empirical.
CYLINDER_MIN_RIDGE_ANGLE = 0.01  # [radians] Flatter edges are ignored. Empirical.
CYLINDER_PARALLEL_COSINE = 0.9999  # [cosine] Between ridges of one cylinder. Empirical.
CYLINDER_ANGLE_TOLERANCE = 0.02  # [relative] Between their dihedral angles. Empirical.
CYLINDER_RCOND = 1e-3  # [ratio] Singular value cutoff of the axis fit. Empirical.
CYLINDER_QUANTIZATION_FACTOR = 8  # [quantization errors] Radial margin of a facet. Empirical.
CYLINDER_MARGIN_DIVISOR = 20  # [ratio] Chord error over an addition to that margin. Empirical.
CYLINDER_MAX_AXIAL_COSINE = 0.01  # [cosine] Between a facet's normal and the axis. Empirical.
CYLINDER_MIN_MEMBER_FRACTION = 0.75  # [of seed facets] Must be on the cylinder. Empirical.
CIRCLE_TOLERANCE = 0.01  # [radii] An inlier's residual. Empirical.
CIRCLE_MIN_SQUARED_SEPARATION = 1e-4  # [radians²] Between two bisectors. Empirical.
CIRCLE_MAX_CANDIDATES = 4  # [count] Radii tried. Empirical.
CIRCLE_DIRECTION_DECIMALS = 1  # [decimals] At which bisectors are distinct. Empirical.

# Local surface fit. Whitened units have an RMS of 1 over the neighborhood.

# [whitened] Each coefficient's prior standard deviation. Empirical.
FIT_PRIORS = (3.0,) * 6 + (0.5,) * 3 + (0.3,) * 4
# [vertices] In a neighborhood. Test: test_surface_fit_recovers_quadric fails at 12.
FIT_MAX_VERTEX_COUNT = 24
FIT_MAX_FACE_COUNT = 1024  # [faces] Searched; a facet may have many. Empirical.
FIT_MIN_DEGREES_OF_FREEDOM = 4  # [count] Needed to estimate the error. Empirical.
FIT_QUANTIZATION_WEIGHT = 0.3  # [quantization errors] A vertex's minimum standard error. Empirical.
FIT_MIN_ERROR = 1e-5  # [whitened] A second minimum. Empirical.
FIT_REFIT_ERROR_RATIO = 2.0  # [ratio] Of residual to assumed error; more refits. Empirical.
# [whitened] More indicates only two rings of vertices. Test: test_surface_fit_recovers_quadric
# fails at 1e9.
FIT_MAX_ORIGIN_ERROR = 0.05
FIT_RULED_SURFACE_ERROR = 0.001  # [whitened] Allowed bending between two rings. Empirical.
FIT_SECANT_ITERATIONS = 6  # [iterations] To find the cone through two rings. Empirical.
MIN_ERROR_PER_OFFSET = 0.04  # [facet offsets] A floor on the standard error. Empirical.
MAX_ERROR_GAIN = 30  # [factor] By which that floor may raise it. Empirical.
LENIENT_OFFSET_FACTOR = 2  # [factor] On the plausible offset, unless strict. Empirical.
BETWEEN_OFFSET_FACTOR = 1.1  # [facet offsets] Of a point between facet and fit. Empirical.
RELIABLE_FIT_FRACTION = 0.25  # [chord errors] A reliable fit's standard error. Empirical.
UNEVEN_WIDTH_RATIO = 1.5  # [ratio] Of two strips; more suggests a cut. Empirical.
CUT_FACET_FRACTION = 0.3  # [of boundary facets] More polygons mark a cut patch. Empirical.
MAX_CURVED_FACET_VERTICES = 4  # [on-surface vertices] A facet with more is flat. Empirical.

# Initial rotations

TIED_AXIS_TOLERANCE = 0.04  # [relative] Closer standard deviations tie. Empirical.
DESCRIPTOR_NEIGHBOR_COUNT = 3  # [vertices] In a vertex descriptor. Empirical.
LANDMARK_TOLERANCE = 4  # [tolerances] Between matching descriptors. Empirical.
LANDMARK_CHORD_ERROR_FACTOR = 2  # [chord errors] Added for crease landmarks. Empirical.
LOOP_LENGTH_WEIGHT = 10  # [landmark tolerances] Per unit of log length. Empirical.
MIN_LEVER_ARM = 4  # [landmark tolerances] From the origin or the first axis. Empirical.
FIRST_LEVER_ARM_FRACTION = 0.05  # [of the longest] For the first landmark. Empirical.
SECOND_LEVER_ARM_FRACTION = 0.2  # [of the longest] For the second landmark. Empirical.
MAX_LANDMARK_CANDIDATES = 48  # [count] Source landmarks examined. Empirical.
MAX_FIRST_LANDMARK_MATCHES = 96  # [count] Target matches tried. Empirical.
MAX_SECOND_LANDMARK_MATCHES = 8  # [count] Tried for each of those. Empirical.
MAX_LANDMARK_ROTATIONS = 24  # [count] For each type of landmark. Derived: a cube has 24.
SWEEP_STEP_COUNT = 24  # [count] Steps in 360°. Empirical.
MAX_SWEEP_STARTS = 8  # [count] The best steps, which are registered. Empirical.
MAX_FARTHEST_DIRECTIONS = 8  # [count] Sweep axes, if all axes tie. Empirical.
FARTHEST_RADIUS_FRACTION = 0.97  # [of the largest radius] Of their vertices. Empirical.
FARTHEST_SEPARATION_COSINE = 0.9  # [cosine] Between two of them. Empirical.
RANKING_DISTANCE_ERROR = 0.5  # [relative] Allowed when ranking rotations. Empirical.

# ICP

ICP_DISTANCE_ERROR = 0.25  # [relative] Allowed in closest-point queries. Empirical.
ICP_FACE_INTERIOR_COSINE = 0.99  # [cosine] Of an offset from a face, not an edge. Empirical.
ICP_ROBUST_WEIGHT = 0.5  # [weight] Of a match's distance in its assumed error. Empirical.
ICP_RCOND = 1e-6  # [ratio] Singular value cutoff of a step. Empirical.
ICP_MAX_STEP = 0.3  # [radians or diameters] For each iteration. Empirical.
ICP_CONVERGENCE_FRACTION = 0.02  # [expected distances] A smaller step ends ICP. Empirical.
COARSE_SAMPLE_COUNT = 48  # [samples] For ranking and coarse ICP. Empirical.
FITTED_SAMPLE_COUNT = 288  # [samples] For ICP on the fitted surfaces. Empirical.
FALLBACK_SAMPLE_COUNT = 96  # [samples] For coarse ICP on different shapes. Empirical.
FALLBACK_START_COUNT = 6  # [count] Initial transforms for different shapes. Empirical.
# [iterations] For each stage of an attempt. Empirical.
COARSE_ITERATIONS, FINE_ITERATIONS, FITTED_ITERATIONS = 5, 10, 6
# [iterations] For different shapes. Empirical.
FALLBACK_COARSE_ITERATIONS, FALLBACK_FINE_ITERATIONS = 8, 12

# Alignment search. The budget is the tolerance, plus the largest chord error where that applies.

VERTEX_RADIUS_TOLERANCE = 4  # [tolerances] Between sorted vertex radii. Empirical.
CORRESPONDENCE_RADIUS = 50  # [tolerances] Of a vertex under an initial transform. Empirical.
MAX_INITIAL_DISTANCE = 0.1  # [diameters] Before ICP. Empirical.
MAX_BUDGET_MULTIPLE = 4  # [budgets] After ICP. Empirical.
COARSE_MARGIN = 0.002  # [diameters] Added to that after coarse ICP. Empirical.
OUTLIER_BUDGET_MULTIPLE = 2  # [budgets] A farther sample is cached as an outlier. Empirical.
OUTLIER_MIN_INLIER_FRACTION = 0.95  # [of samples] Within the budget, to cache it. Empirical.
RECENT_OUTLIER_COUNT = 4  # [samples] Cached outliers that ICP includes. Empirical.
REPEATED_OUTLIER_TOLERANCE = 0.05  # [relative] Of an outlier's unchanged distance. Empirical.
SAME_ROTATION_TOLERANCE = 0.005  # [radians] Closer transforms are verified once. Empirical.
# [count] For each scale and handedness; more favor chance matches. Empirical.
MAX_REMESH_ATTEMPTS = 3
LARGE_OVERLAP_FRACTION = 0.75  # [of samples] If more coincide, the scale is known. Empirical.
SAME_SURFACE_MOMENT_TOLERANCE = 4  # [tolerances] More rules out an exact match. Empirical.
SAME_SURFACE_VERTEX_RATIO = 0.8  # [ratio] Of feature vertex counts; less does too. Empirical.
EXACT_COPY_MOMENT_TOLERANCE = 2  # [quantization errors] To search past a match. Empirical.
EXACT_COPY_VERTEX_RATIO = 0.98  # [ratio] Of feature vertex counts, likewise. Empirical.

# Overlap

OVERLAP_DISTANCE = 1e-3  # [diameters] Added to the tolerance and the chord error. Empirical.
MIN_REGISTRATION_OVERLAP = 0.3  # [of the area] More selects a pose by overlap. Empirical.
OVERLAP_TIE_MARGIN = 0.03  # [of the area] Within it, the mean distance selects. Empirical.
MIN_REVISION_OVERLAP = 0.75  # [of the area] Joins two revisions. Empirical.
# [of the area] With the newest revision, of one that is joined through others. Empirical.
MIN_CHAINED_REVISION_OVERLAP = 0.5

# Distance signatures

SIGNATURE_PROBE_COUNT = 256  # [points] Empirical.
SIGNATURE_CHORD_ERROR_FACTOR = 2  # [largest chord errors] Between two duplicates. Empirical.

# Large meshes

LARGE_MESH_FACE_COUNT = 400_000  # [faces] A mesh with more takes the linear-time path. Empirical.
TESSELLATION_SHELL_COUNT = 4  # [shells] That sample its tessellation. Empirical.
TESSELLATION_SHELL_FACE_COUNT = 16_000  # [faces] In each. Empirical.
# [tolerances] Between faces under an initial transform. A farther vertex is an edit. Empirical.
TRIANGLE_SEARCH_RADIUS = 4
# [of the search radius] A face this close ends the search for a closer one. Empirical.
EXACT_TRIANGLE_RADIUS_FRACTION = 1 / 64
MIN_EIGENGAP = 1e-3  # [total variances] Makes the principal axes of exact copies agree. Empirical.
MIN_CHIRAL_SKEWNESS = 0.01  # [cubed RMS radii] By which a reflection changes a moment. Empirical.

# Preconditions of a match

SAME_VERTEX_DISTANCE = 2  # [tolerances] Between coincident vertices. Empirical.
MERGED_VERTEX_FRACTION = 0.1  # [of vertices] That quantization may merge. Empirical.
EQUAL_VERTEX_COUNT_TOLERANCE = 0.01  # [relative] Within it, moments must be equal. Empirical.
SIMILAR_VERTEX_COUNT_TOLERANCE = 0.1  # [relative] Within it, they must be close. Empirical.
BOUNDARY_LENGTH_TOLERANCE = 0.05  # [relative] Between open boundary lengths. Empirical.
MAX_CRACK_LENGTH = 100  # [quantization errors] Open edges that rounding may leave. Empirical.

# Distances that tessellation explains

OPPOSITE_CURVATURE_COSINE = -0.8  # [cosine] Between offset directions of a dimple. Empirical.
MAX_CHORD_SLOPE = 0.5  # [ratio] Of chord error to distance from a vertex. Empirical.
# [cosine] Between normals of one smooth surface: the crease angle plus 10%. Empirical.
SIMILAR_NORMAL_COSINE = math.cos(CREASE_ANGLE * 1.1)
NORMAL_SEARCH_RADIUS = 2  # [chord errors] To a face with a similar normal. Empirical.
COPLANAR_COSINE = 0.999  # [cosine] Between coplanar faces. Empirical.
TRANSVERSE_COSINE = 0.97  # [cosine] Surfaces that meet at over 14° are distinct. Empirical.
MIN_CURVED_CHORD_ERROR = 3e-4  # [diameters] Allowed on any curved facet. Empirical.
PROJECTION_RESIDUAL_FRACTION = 0.25  # [facet offsets] Allowed after projection. Empirical.
PROJECTION_STANDARD_ERRORS = 4  # [standard errors] The same, for a reliable fit. Empirical.
WEDGE_FACTOR = 4.0  # [facet offsets] The distance along a thin wedge. Empirical.

# Edit detection

SIGNIFICANT_CHORD_ERROR = 4.0  # [tolerances] A facet with more is clearly curved. Empirical.
MIN_MOVED_FACET_FRACTION = 0.5  # [of a patch's facets] Remeshing moves more. Empirical.
DEEP_FACET_DISTANCE = 0.004  # [diameters] More must be typical of its patch. Empirical.
SIMILAR_DEPTH_FRACTION = 0.5  # [of that distance] Counts as equally deep. Empirical.
MIN_DEEP_AREA_FRACTION = 0.2  # [of a patch's area] Must be equally deep. Empirical.
MOVED_VERTEX_FRACTION = 0.5  # [of curved vertices] Remeshing moves more. Empirical.
MOVED_VERTEX_RATIO = 1.15  # [ratio] Of the two unmatched counts, in an edit. Empirical.
MOVED_VERTEX_MARGIN = 3  # [vertices] Added to that limit. Empirical.
SAME_TESSELLATION_FRACTION = 0.75  # [of curved samples] That coincide or are congruent. Empirical.
MIN_CURVED_SAMPLE_COUNT = 8  # [samples] That fraction's minimum denominator. Empirical.
CONGRUENT_EDGE_TOLERANCE = 5e-6  # [diameters] Between congruent triangles' edges. Empirical.
MAX_TRIANGLE_SCALE_CHANGE = 0.02  # [relative] Corrected before that test. Empirical.
TRIANGLE_SIZE_WEIGHT = 0.01  # [weight] Of log size in a triangle descriptor. Empirical.
COVERED_HOLE_MARGIN = 1.5  # [tolerances] By which the other surface is closer. Empirical.
# [standard errors] Large, for heavy-tailed residuals. Test:
# test_size_change_below_chord_error_is_detected fails at 800.
OUTLIER_STANDARD_ERRORS = 8.0
OUTLIER_NORMAL_COSINE = 0.8  # [cosine] Less indicates a fit of another face. Empirical.
VERTEX_INSET_FRACTION = 0.2  # [of the distance] Toward the face centroid. Empirical.
DIFFERENT_SURFACE_OUTLIER_FRACTION = 0.25  # [of vertices] Rules out every transform. Empirical.
COARSE_VERTEX_COUNT = 512  # [vertices] In the first outlier test. Empirical.
# [vertices] In the second. Test: test_single_moved_vertex_is_detected fails at 512.
FINE_VERTEX_COUNT = 16384
NEGLIGIBLE_MEAN_CHORD_ERROR = 1e-3  # [diameters] Finer meshes skip the second. Empirical.
# [facets] Tested for a shallow flat. Test: test_flat_with_all_vertices_on_sphere_is_detected fails
# at 0.
MAX_FLAT_CANDIDATES = 256
MAX_ACCIDENTAL_FACET_EDGES = 6  # [edges] Of accidentally coplanar triangles. Empirical.
# [diameters] A shallower flat may be accidental. Test:
# test_flat_with_all_vertices_on_sphere_is_detected fails at 0.01.
MIN_FLAT_DEPTH = 2e-4
MAX_FACET_INRADIUS = 1.5  # [mean edge lengths] A larger facet is a designed flat. Empirical.
