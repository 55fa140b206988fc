"""LongBench Pro's tasks, with the names that its data and its scorer use."""

from typing import NamedTuple


class Task(NamedTuple):
    primary_name: str  # such as T3. Evidence-Grounded QA
    secondary_name: str
    metric: str


# Each primary task's secondary tasks, with their metrics. Both are numbered in this order.
_METRICS = {
    "Retrieval & Ranking": {"Global Cohesive Retrieval": "ndcg", "Key-Snippet Retrieval": "ndcg"},
    "Sequencing & Structure Reconstruction": {
        "Global Timeline Reconstruction": "pairwise",
        "Local Causal Chain Sorting": "pairwise",
    },
    "Evidence-Grounded QA": {"Multi-Doc Integration QA": "accuracy", "Single-Hop Fact QA": "accuracy"},
    "Summarization & Synthesis": {
        "Global-Coverage Constrained Summary": "summary",
        "Query-Focused Summary": "summary",
    },
    "Attribution & Citation Alignment": {
        "Full-Sentence Citation Alignment": "set-f1",
        "Key-Statement Citation Alignment": "set-f1",
    },
    "Aggregation & Clustering": {
        "Large-Scale Document Clustering": "subem",
        "Targeted Subset Cluster Identification": "set-f1",
        "Global Frequency Analysis": "pairwise",
    },
    "Consistency & Compliance Checking": {
        "Global Conflict & Inconsistency Localization": "set-f1",
        "Targeted Rule or Condition Violation Detection": "set-f1",
        "Comprehensive Error & Anomaly Sweep": "set-f1",
    },
    "Structured & Numeric Reasoning": {
        "Structured Multi-Source Consistency Verification": "subem",
        "Single-Source Targeted Aggregation": "subem",
        "Long-Context Procedural State Tracking": "subem",
    },
    "Version & Code Diff Analysis": {
        "Dependency-Aware Multi-Version Impact Analysis": "set-f1",
        "Localized Interface Change Detection": "set-f1",
    },
    "Rule Induction & In-Context Learning": {
        "Large-Scale In-Context Rule Induction": "subem",
        "Targeted Example-Based Rule Induction": "subem",
    },
    "Dialogue Memory & Long-Horizon Tracking": {
        "Long-Range Entity & Commitment Tracking": "accuracy",
        "Short-Range Reference Resolution & State Query": "accuracy",
    },
}
TASKS = {
    f"t{major}.{minor}": Task(f"T{major}. {primary}", f"T{major}.{minor} {secondary}", metric)
    for major, (primary, metrics) in enumerate(_METRICS.items(), 1)
    for minor, (secondary, metric) in enumerate(metrics.items(), 1)
}
