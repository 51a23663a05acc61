// The JSON types of /api/cleanup.

interface FileMove {
  path: string;
  reason: "same directory" | "reviewed" | "copied directory" | "dependency";
  bytes: number;
  sha256: string;
  keeper: string | null;
  keeper_sha256: string | null;
  used_by: string[];
}

interface UnmovedFile {
  path: string;
  cause: string;
}

interface CleanupPlan {
  activity: JobStatus;
  id: string;
  moves: FileMove[];
  kept: UnmovedFile[];
  trash: string;
  trashed: number | null;
  interrupted: boolean;
  allowed: boolean;
  apply_command: string;
  undo_command: string;
}

interface CleanupOutcome {
  moved: number;
  failed: UnmovedFile[];
}
