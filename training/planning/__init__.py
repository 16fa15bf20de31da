"""From what was asked to the plan, in one direction. Start reading at planner.py."""
