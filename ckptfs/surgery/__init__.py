"""Bulk edits. Each works on a Workspace, and stages at most one undo step."""
