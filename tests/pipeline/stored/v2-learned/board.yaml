version: 2
base: orin-jp6
dla:
  rejects:
    - {op: Sigmoid, fault: uncompilable, only: int8}
    - {op: Add, where: {operand: constant}, only: no-gpu-fallback}
  accepts:
    - {op: Clip, where: {low: -1, high: 1}, evidence: It is invented.}
