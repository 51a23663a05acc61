# A row has a name, options for `train` (`flags`), and published values (`paper`) by metric and dataset.
# Scores are percentages here, as in the papers. Rows with equal flags share their runs.
# In a chart, a bar's label is the text after ` = ` in its row's name.

table1:
  title: Classification and retrieval on ModelNet
  measures: [accuracy, class_accuracy, map, map_unit_length]
  rows:
    - name: CAR-Net, 12 views
      paper:
        accuracy: &carnet {ModelNet40: 95.22, ModelNet10: 95.82}
        map: {ModelNet40: 91.27, ModelNet10: 91.53}
    - name: CAR-Net, 20 views
      flags: {views: 20}
      paper:
        accuracy: {ModelNet40: 97.73, ModelNet10: 99.01}
        map: {ModelNet40: 95.04, ModelNet10: 97.12}
    - &relation
      name: Relation Network, 12 views
      flags: {model: relation}
      paper:
        accuracy: {ModelNet40: 94.3, ModelNet10: 95.3}
        class_accuracy: {ModelNet40: 92.3, ModelNet10: 95.1}
        map: {ModelNet40: 86.7}

table2:
  title: SHREC17 retrieval, in two stages
  measures: [micro_precision, micro_recall, micro_f1, micro_map, micro_ndcg,
             macro_precision, macro_recall, macro_f1, macro_map, macro_ndcg]
  rows:
    - name: CAR-Net, 20 views
      flags: {views: 20}
      paper:
        micro_precision: {ShapeNetCore55: 81.5}
        micro_recall: {ShapeNetCore55: 80.5}
        micro_f1: {ShapeNetCore55: 80.3}
        micro_map: {ShapeNetCore55: 77.2}
        micro_ndcg: {ShapeNetCore55: 86.5}
        macro_precision: {ShapeNetCore55: 62.7}
        macro_recall: {ShapeNetCore55: 69.1}
        macro_f1: {ShapeNetCore55: 63.2}
        macro_map: {ShapeNetCore55: 62.4}
        macro_ndcg: {ShapeNetCore55: 69.4}

table3:
  title: Ablations
  rows:
    - &default {name: CAR-Net, paper: {accuracy: *carnet}}
    - {name: No CAR, flags: {model: baseline}, paper: {accuracy: &baseline {ModelNet40: 93.68, ModelNet10: 94.38}}}
    - {name: No viewpoint terms, flags: {viewpoint_terms: false}, paper: {accuracy: {ModelNet40: 94.33, ModelNet10: 95.37}}}
    - {name: No position terms, flags: {position_terms: false}, paper: {accuracy: {ModelNet40: 94.96, ModelNet10: 95.39}}}
    - {name: Sum pooling, flags: {pooling: sum}, paper: {accuracy: {ModelNet40: 94.32, ModelNet10: 95.48}}}
    - {name: Mean pooling, flags: {pooling: mean}, paper: {accuracy: {ModelNet40: 94.49, ModelNet10: 95.37}}}
    - {name: Nonlocal blocks, flags: {model: nonlocal}, paper: {accuracy: {ModelNet40: 93.87, ModelNet10: 95.04}}}

table4:
  title: The stage that has CAR
  measures: [accuracy, relative_training_time]
  rows:
    - {name: RES4, paper: {accuracy: *carnet, relative_training_time: {V100: 1.0}}}
    - {name: RES3, flags: {stages: [3]}, paper: {accuracy: {ModelNet40: 94.61, ModelNet10: 95.59}, relative_training_time: {V100: 4.49}}}
    - {name: RES5, flags: {stages: [5]}, paper: {accuracy: &res5 {ModelNet40: 95.02, ModelNet10: 95.70}, relative_training_time: {V100: 0.81}}}

table5:
  title: The number of CAR modules
  rows:
    - {name: One at RES4, flags: {per_stage: 1}, paper: {accuracy: {ModelNet40: 95.10, ModelNet10: 95.26}}}
    - {name: Two at RES4, paper: {accuracy: *carnet}}
    - {name: Two each at RES4 and RES5, flags: {stages: [4, 5]}, paper: {accuracy: {ModelNet40: 95.10, ModelNet10: 95.26}}}
    - {name: Two each at RES3 to RES5, flags: {stages: [3, 4, 5]}, paper: {accuracy: {ModelNet40: 94.12, ModelNet10: 94.93}}}

# The paper's first column repeats Table IV's RES5 row, not its default's scores, so these are at RES5.
table6:
  title: The correspondence descriptor
  rows:
    - {name: Relative (equation 14), flags: {stages: [5]}, paper: {accuracy: *res5}}
    - {name: Absolute, flags: {stages: [5], descriptor: absolute}, paper: {accuracy: {ModelNet40: 94.81, ModelNet10: 95.37}}}
    - {name: No distance, flags: {stages: [5], descriptor: no-distance}, paper: {accuracy: {ModelNet40: 94.94, ModelNet10: 95.70}}}
    - {name: With the neighbour, flags: {stages: [5], descriptor: with-neighbour}, paper: {accuracy: {ModelNet40: 95.03, ModelNet10: 95.70}}}

# The paper lists no classes. These have exactly its counts of training and test shapes. For a dataset
# that lacks them, `quarter` selects a quarter of its sorted class names.
table7:
  title: Subsets of the classes
  rows:
    - name: Subset 1
      flags: {classes: [flower_pot, glass_box, guitar, keyboard, lamp, laptop, mantel, person, piano, plant]}
      quarter: 0
      paper: {accuracy: {ModelNet40: 96.17}}
    - name: Subset 2
      flags: {classes: [radio, range_hood, sink, stairs, stool, tent, tv_stand, vase, wardrobe, xbox]}
      quarter: 1
      paper: {accuracy: {ModelNet40: 98.18}}
    - name: Subset 3
      flags: {classes: [airplane, bench, bookshelf, bottle, bowl, car, cone, cup, curtain, door]}
      quarter: 2
      paper: {accuracy: {ModelNet40: 99.03}}
    - name: Subset 4
      flags: {classes: [bathtub, bed, chair, desk, dresser, monitor, night_stand, sofa, table, toilet]}
      quarter: 3
      paper: {accuracy: {ModelNet40: 95.82}}
    - {name: All classes, paper: {accuracy: {ModelNet40: 95.22}}}

table8:
  title: Vertex noise of deviation 0.2 at evaluation
  measures: [accuracy, noisy_accuracy]
  rows:
    - {name: CAR-Net, paper: {accuracy: *carnet, noisy_accuracy: {ModelNet40: 87.88, ModelNet10: 94.27}}}
    - {name: MVCNN, flags: {model: mvcnn}, paper: {accuracy: {ModelNet40: 94.08, ModelNet10: 94.49}, noisy_accuracy: {ModelNet40: 85.41, ModelNet10: 92.95}}}
    - {name: Baseline, flags: {model: baseline}, paper: {accuracy: *baseline, noisy_accuracy: {ModelNet40: 85.57, ModelNet10: 90.30}}}

table9:
  title: Size, and the time for one shape on Gluon
  measures: [megabytes, seconds, relative_time]
  rows:
    - {name: MVCNN, flags: {model: mvcnn}, paper: &plain {megabytes: {ModelNet40: 44.8}, seconds: {V100: 0.12}, relative_time: {V100: 1.0}}}
    - {name: Baseline, flags: {model: baseline}, paper: *plain}
    - {name: CAR-Net, paper: {megabytes: {ModelNet40: 45.7}, seconds: {V100: 0.20}, relative_time: {V100: 1.65}}}

figure9:
  title: K2, the neighbours in other views
  chart: true
  rows:
    - {name: K2 = 1, flags: {k2: 1}, paper: {accuracy: {ModelNet40: 95.30, ModelNet10: 95.04}}}
    - {name: K2 = 2, flags: {k2: 2}, paper: {accuracy: {ModelNet40: 95.42, ModelNet10: 94.93}}}
    - {name: K2 = 4, flags: {k2: 4}, paper: {accuracy: {ModelNet40: 95.26, ModelNet10: 95.15}}}
    - {name: K2 = 8, paper: {accuracy: *carnet}}
    - {name: K2 = 16, flags: {k2: 16}, paper: {accuracy: {ModelNet40: 95.06, ModelNet10: 95.48}}}
    - {name: K2 = 32, flags: {k2: 32}, paper: {accuracy: {ModelNet40: 94.98, ModelNet10: 95.26}}}

figure10:
  title: K1, the neighbours in the same view
  chart: true
  rows:
    - {name: K1 = 1, flags: {k1: 1}, paper: {accuracy: {ModelNet40: 94.93, ModelNet10: 95.59}}}
    - {name: K1 = 2, paper: {accuracy: *carnet}}
    - {name: K1 = 3, flags: {k1: 3}, paper: {accuracy: {ModelNet40: 94.32, ModelNet10: 95.59}}}
    - {name: K1 = 4, flags: {k1: 4}, paper: {accuracy: {ModelNet40: 94.12, ModelNet10: 95.37}}}
    - {name: K1 = 5, flags: {k1: 5}, paper: {accuracy: {ModelNet40: 93.92, ModelNet10: 95.37}}}
    - {name: K1 = 6, flags: {k1: 6}, paper: {accuracy: {ModelNet40: 94.12, ModelNet10: 94.93}}}

relation:
  title: The Relation Network's views, stages and blocks
  rows:
    - *relation
    - {name: 6 views, flags: {model: relation, views: 6}, paper: {accuracy: {ModelNet40: 94.1}}}
    - {name: 3 views, flags: {model: relation, views: 3}, paper: {accuracy: {ModelNet40: 93.5}}}
    - {name: Reinforcing at RES2, flags: {model: relation, stages: [2]}, paper: {accuracy: {ModelNet40: 93.9}}}
    - {name: Reinforcing at RES3, flags: {model: relation, stages: [3]}, paper: {accuracy: {ModelNet40: 93.7}}}
    - {name: Reinforcing at RES4, flags: {model: relation, stages: [4]}, paper: {accuracy: {ModelNet40: 94.0}}}
    - {name: No Integrating, flags: {model: relation, integrating: false}, paper: {accuracy: {ModelNet40: 93.8}}}
    - {name: No Reinforcing, flags: {model: relation, stages: []}}
    - {name: Normalised across views, flags: {model: relation, normalisation: across}}
    - {name: Normalised inside views, flags: {model: relation, normalisation: inside}}

variations:
  title: Choices that the paper does not measure
  rows:
    - *default
    - {name: ReLU gate, flags: {gate: relu}}
    - {name: ResNet-34, flags: {backbone: resnet34}}
    - {name: ResNet-50, flags: {backbone: resnet50}}
