"""The paper's value-based baselines, in OGBench's forms: GCIQL, HIQL and QRL."""
