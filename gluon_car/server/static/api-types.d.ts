// Response types of /api. tests/server/test_routes.py checks them against /openapi.json.

interface ShapeSummary {
  key: string;
  name: string;
  format: string;
  size: number[];
  in_millimetres: boolean;
  extents: number[];
  unit: string | null;
  missing: boolean;
  stack: number | null;
  stack_size: number;
  faces: number | null;
  label: string | null;
}

interface JobStatus {
  stage: string;
  done: number;
  total: number;
  problem: string | null;
  can_prune: boolean;
  missing: number;
}

interface LibraryStatus {
  library: string;
  shapes: number;
  skipped: number;
  unsupported: number;
  revision: number;
  state_version: string;
  activity: JobStatus;
  reads_words: boolean;
  categories: string[];
  models: string[];
  model_titles: Record<string, string>;
  upload_limit: number;
}

interface ShapePage {
  total: number;
  files: number;
  shapes: ShapeSummary[];
  stacks: Record<string, string[]>;
}

interface FacetCount {
  name: string;
  shapes: number;
}

interface Facets {
  folders: FacetCount[];
  formats: FacetCount[];
  labels: FacetCount[];
  unlabelled: number;
}

interface SkippedFiles {
  files: { name: string; cause: string }[];
  passed_over: { counts: Record<string, number>; advice: string[] };
}

interface UnsupportedFilePage {
  total: number;
  names: string[];
}

interface ShapeDependencies {
  included: string[];
  excluded: number;
}

interface ShapeDetails {
  shape: ShapeSummary;
  path: string;
  bytes: number | null;
  searchable: boolean;
}

interface SearchMatch {
  matched: ("name" | "label" | "appearance" | "part")[];
  object?: string;
}

interface SearchResponse {
  query: string;
  close_count: number;
  matches: SearchMatch[];
  cards: ShapeSummary[];
  picture: string | null;
}

interface LabelProbability {
  label: string;
  probability: number;
}

interface LabelSuggestion {
  shape: ShapeSummary;
  label: string;
  candidates: LabelProbability[];
}

interface CategoryCounts {
  name: string;
  words: string;
  labelled: number;
  proposed: number;
}

interface SuggestionQueue {
  categories: CategoryCounts[];
  unplaced: CategoryCounts;
  shapes: number;
  waiting: number;
  proposals: LabelSuggestion[];
  undo: string | null;
}

interface LabelImport {
  labelled: number;
  unmatched: string[];
  undo_id: number | null;
}

interface UndoEntry {
  name: string;
  shape: string | null;
}

interface Classification {
  model: string;
  classes: string[];
  label: string | null;
  probability: number;
  up: string | null;
  candidates: LabelProbability[];
  views: string[];
  matches: number[][][][][];
}
