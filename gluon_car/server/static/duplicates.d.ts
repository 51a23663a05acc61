// The JSON types of duplicate review and of shape comparison.

interface DuplicateMember {
  shape: ShapeSummary;
  relation: string | null;
  deviation: number;
  bytes: number;
  freeable: number;
  is_link: boolean;
  is_chosen: boolean;
  notes: string[];
}

interface DuplicateGroup {
  number: number;
  members: DuplicateMember[];
  chosen: string | null;
  is_reviewed: boolean;
}

interface DuplicateGroupPage {
  activity: JobStatus;
  total: number;
  reviewed: number;
  freeable: number;
  remeshed: number;
  unchecked: string[];
  groups: DuplicateGroup[];
}

interface ShapeDuplicates {
  working: boolean;
  shapes: ShapeSummary[];
}

interface ShapeRevision {
  shape: ShapeSummary;
  modified: number | null;
  overlap: number | null;
  deviation: number | null;
}

interface ShapeRevisions {
  revisions: ShapeRevision[];
}

interface ShapeComparison {
  first: ShapeSummary;
  second: ShapeSummary;
  relation: string;
  scale: number;
  deviation: number;
  overlap: number;
  color_range: number;
  colors: string[];
}
