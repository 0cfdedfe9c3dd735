"""From Dynamo's FX graph to a Plan: rewrites around AOTAutograd, and the importer."""
