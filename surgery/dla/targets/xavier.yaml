version: 1
base: orin-jp5
summary: Xavier, JetPack 5
chip: Xavier
dla: {softmax: false, exclusive_average: false, sparsity: false}
