"""The small language of filters, derived variables and formulas. It is data, and never reaches `eval`.

    syntax.py      the grammar, and the tree that a text becomes
    expression.py  the functions, and the check that numbers, texts and conditions are each where they belong
    formula.py     a regression's outcome and terms
    variables.py   derived variables, in the order in which they can be computed
    evaluation.py  an expression's value in each row, with NumPy or as an ONNX graph

Every operator and function sees one row. `config/expressions.py` finds the expressions of a config.
"""
