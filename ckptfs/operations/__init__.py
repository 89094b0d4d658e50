"""What the verbs do, each in the module of its name. An edit stages at most one undo step."""
