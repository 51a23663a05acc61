# Queries for `benchmarks.library.real_libraries`. The queries and their answers are model-labelled,
# and were written from file names or thumbnails before any search. An answer is a regular
# expression that the stem of the first match must start with. A photograph is named by its
# ImageNet class. `sources` maps a repository to a regular expression for the stems to index, and
# `suffix` is a glob.
development:
  furniture and graveyard:
    suffix: .gltf
    sources:
      KayKit-Furniture-Bits-1.0: "armchair|bed_double_A|bed_single_B|book_set|cabinet_medium|cactus_small_A|chair_[AC]|chair_A_wood|chair_stool|couch|lamp_.*|pictureframe_medium|pillow_.|rug_oval_.|shelf_B_large_decorated|table_medium"
      KayKit-Halloween-Bits-1.0: "arch|bench|bone_A|candle|coffin|crypt|fence|grave_A|lantern_standing|pillar|pumpkin_orange|pumpkin_yellow|pumpkin_orange_jackolantern|ribcage|skull|tree_dead_large|tree_pine_(orange|yellow)_large"
    texts:
      sofa: couch
      wooden chair: chair_A
      something to sleep in: bed
      floor lamp: lamp_standing
      books: book|shelf
      potted plant: cactus
      dresser: cabinet
      carpet: rug
      tombstone: grave
      casket: coffin
      jack o lantern: pumpkin_orange_jack
      human skull: skull
      park bench: bench
      iron fence: fence
      bare tree: tree_dead
      picture frame: pictureframe
      burning candle: candle
      mausoleum: crypt
      cushion: pillow
      dining table: table
      lantren: lantern
      Stuhl: chair|armchair
    colors:
      blue pillow: pillow_B
      yellow pillow: pillow_A
      blue rug: rug_oval_B
      yellow rug: rug_oval_A
      orange pumpkin: pumpkin_orange
      yellow pumpkin: pumpkin_yellow
    absent: [airplane, guitar, sports car, horse, bicycle, laptop, wooden barrel, sword, toilet, teapot, piano, sailing boat, table tennis racket, refrigerator, ladder, hammer]
    photographs:
      studio_couch: couch|bed
      table_lamp: lamp
      lampshade: lamp
      four-poster: bed
      pillow: pillow
      park_bench: bench
      jack-o'-lantern: pumpkin
      candle: candle
      chiffonier: cabinet
      dining_table: table|chair
      rocking_chair: chair|armchair
      folding_chair: chair|armchair
      picket_fence: fence
      bookcase: shelf|book
      triumphal_arch: arch
      prayer_rug: rug
    absent_photographs: [airliner, acoustic_guitar, sports_car, mountain_bike, laptop, teapot, hammer, toaster, tractor, violin, umbrella, canoe, backpack, revolver]
  MINI kit:
    suffix: .stl
    sources:
      Original-Prusa-MINI: ".*"
    texts:
      x carriage: MINI-x-carriage
      spool holder: MINI-(base|rail)-spool
      fan spacer: MINI-fan-spacer$
      heatbed cover top: MINI-heatbed-cable-cover-top
      round knob: MINI-knob
      y belt: MINI-y-belt
      senzor lever: MINI-fsenzor-lever
      rear extruder: MINI-extruder-rear
    absent: [airplane, chair, dragon, coffee mug, skull, chess piece]
  city and restaurant:
    suffix: .gltf
    sources:
      KayKit-City-Builder-Bits-1.0: "bench|box_A|building_[CD]|bush|car_.*|dumpster|firehydrant|road_straight_crossing|streetlight|trafficlight_A|watertower"
      KayKit-Restaurant-Bits-1.0: "bowl|chair_A|chair_stool|crate|crate_tomatoes|cuttingboard|dishrack_plates|door_.|extractorhood|food_burger|food_ingredient_(carrot|cheese|lettuce|steak|tomato)|food_stew|fridge_A|jar_[AC]_large|ketchup|kitchencounter_sink|kitchentable_[AB]|knife|menu|mustard|oven|pan_[AB]|papertowel|plate|pot_A|stove_multi|table_round_A|wall_window_closed"
    texts:
      refrigerator: fridge
      hamburger: food_burger
      frying pan: pan
      saucepan: pot|pan
      kitchen knife: knife
      chopping board: cuttingboard
      fire hydrant: firehydrant
      traffic lights: trafficlight
      street lamp: streetlight
      police car: car_police
      cab: car_taxi
      apartment building: building
      cardboard box: box
      garbage container: dumpster
      water tower: watertower
      wooden crate: crate
      round table: table_round
      kitchen sink: kitchencounter_sink
      gas cooker: stove|oven
      bowl of soup: food_stew
      wheel of cheese: food_ingredient_cheese
      a piece of meat: food_ingredient_steak
      zebra crossing: road_straight_crossing
      bar stool: chair_stool
      somewhere to sit: chair|bench
      shrub: bush
      paper towels: papertowel
      tomatoe: food_ingredient_tomato|crate_tomatoes
      Kühlschrank: fridge
      zanahoria: food_ingredient_carrot
    colors:
      red car: car_hatchback
      green car: car_stationwagon
      blue car: car_sedan
      yellow car: car_taxi
      red bottle: ketchup
      yellow bottle: mustard
      green door: door_A
      brown door: door_B
      green table: kitchentable_B
      gray table: kitchentable_A
      red building: building_C
      green building: building_D
      jar with a blue lid: jar_A
      jar with a brown lid: jar_C
    absent: [helicopter, violin, elephant, motorcycle, bed, skull, pumpkin, umbrella, television, rocket, tent, shoe, camera, bathtub, wooden ship, traffic cone]
    photographs:
      cab: car
      police_van: car
      beach_wagon: car
      traffic_light: trafficlight
      water_tower: watertower
      refrigerator: fridge
      frying_pan: pan
      Dutch_oven: pot
      cheeseburger: food_burger
      head_cabbage: food_ingredient_lettuce
      cleaver: knife
      crate: crate
      carton: box
      plate_rack: dishrack
      paper_towel: papertowel
      park_bench: bench
      soup_bowl: bowl|food_stew
      mixing_bowl: bowl
      stove: stove|oven
      menu: menu
      dining_table: table|kitchentable|chair
      ashcan: dumpster
    absent_photographs: [warplane, electric_guitar, cello, running_shoe, reflex_camera, four-poster, sewing_machine, mountain_tent, padlock, hourglass, schooner, teddy, power_drill, grand_piano]
  i3 kit:
    suffix: .stl
    sources:
      Original-Prusa-i3: ".*"
    texts:
      x carriage: x-carriage$
      extruder body: extruder-body
      fan shroud: fan-shroud
      lcd knob: LCD-knob
      belt tensioner: y-belt-tensioner
      y motor: y-motor-holder
      mmu2s idler: extruder-idler-mmu2s
      einsy door: Einsy-doors
      raspberry: raspberry_cover
      spoolholder: Spool-holder
      power supply cover: (?i:psu-cover)
      top of the z axis: z-axis-top
      end stop: endstop-block
      8mm: Heatbed-cable-clip_for
      heat bed cable clip: (?i:heatbed-cable.*clip)
      rpi: rpi-zero
      tension: y-belt-tensioner
      ir sensor holder: ir-sensor-holder
      display cover: LCD-cover
      hinges: Einsy-hinges
    absent: [helicopter, sofa, cat, flower vase, teapot, spur gear]
held out:
  dungeon, village and space base:
    suffix: .gl[bt]*
    sources:
      KayKit-Dungeon-Remastered-1.0: '(banner_(blue|green|red|yellow)|barrel_large|bed_decorated|bottle_A_(brown|green)|candle_lit|chair|chest|coin_stack_large|floor_tile_big_spikes|keg|key|pillar|plate_food_A|shelves|stairs|stool|sword_shield|table_long|torch_lit|wall_doorway)(\.gltf)?'
      KayKit-Medieval-Hexagon-Pack-1.0: "building_(castle|church)_(blue|red)|building_(well|windmill|home_A)_green|building_bridge_A|bucket_water|cloud_big|crate_A_big|fence_wood_straight|flag_(blue|red)|ladder|mountain_A|pallet|resource_lumber|sack|target|tent|tree_single_A|wheelbarrow"
      KayKit-Space-Base-Bits-1.0: "basemodule_A|drill_structure|lander_A|landingpad_large|rock_A|solarpanel|spacetruck|windturbine_tall"
    texts:
      wooden barrel: barrel|keg
      treasure chest: chest
      pile of money: coin
      staircase: stairs
      door key: key
      flaming torch: torch
      medieval weapons: sword_shield
      somewhere to sleep: bed
      dinner: plate_food
      stone column: pillar
      spike trap: floor_tile_big_spikes
      fortress: building_castle
      chapel: building_church
      cottage: building_home
      wishing well: building_well
      pail: bucket
      pine tree: tree
      stack of logs: resource_lumber
      archery target: target
      wheel barrow: wheelbarrow
      photovoltaic panel: solarpanel
      wind turbine: windturbine
      lorry: spacetruck
      spaceship: lander
      boulder: rock|mountain
      wooden box: crate|chest
      laddder: ladder
      Windmühle: building_windmill
      botella: bottle
      bookshelf: shelves
    colors:
      blue tapestry: banner_blue
      green tapestry: banner_green
      red tapestry: banner_red
      yellow tapestry: banner_yellow
      green flask: bottle_A_green
      brown flask: bottle_A_brown
      castle with a blue roof: building_castle_blue
      castle with a red roof: building_castle_red
      chapel with a blue roof: building_church_blue
      chapel with a red roof: building_church_red
      blue pennant: flag_blue
      red pennant: flag_red
    absent: [submarine, trumpet, giraffe, skateboard, washing machine, pizza, telephone, dinosaur, scissors, sofa, traffic light, frying pan, pirate ship, teddy bear, computer keyboard, red bus, cowboy hat, lighthouse, snowman, microscope]
    photographs:
      barrel: barrel|keg
      rain_barrel: barrel|keg
      wine_bottle: bottle
      beer_bottle: bottle
      candle: candle
      chest: chest
      shield: sword_shield
      torch: torch
      castle: building_castle
      church: building_church
      barrow: wheelbarrow
      bucket: bucket
      flagpole: flag
      solar_dish: solarpanel
      trailer_truck: spacetruck
      crate: crate
      four-poster: bed
      folding_chair: chair|stool
      worm_fence: fence
      alp: mountain
      mountain_tent: tent
      pedestal: pillar
    absent_photographs: [submarine, cornet, zebra, washer, pizza, dial_telephone, computer_keyboard, school_bus, cowboy_hat, banana, electric_fan, sunglasses, goldfish, soccer_ball, microwave]
  Trident kit:
    suffix: .stl
    sources:
      Voron-Trident: '(\[a\]_)?(spool_holder|ptfe|door_hinge|handle_a|latch|exhaust|corner_panel_clip_6|raspberrypi|psu_stab|pcb_din|Octopus|SKR_Pro|x_carriage|pinda|xy_(left|right)_upper|y_endstop|z_endstop|z_stepper|z_bed|mini12864_case_(front_insert|rear)|fan_grill_a|idler_housing|MGN|wago|circlip|cable_bridge).*'
    texts:
      spool arm: spool_holder_arm
      hinge: door_hinge
      door handle: handle_a
      raspberry pi: raspberrypi
      octopus: Octopus
      left x carriage: x_carriage_frame_left
      z endstop: z_endstop
      mgn12: MGN12
      filter housing: exhaust_filter_housing
      fan grille: .*fan_grill
      din clip: pcb_din_clip
      rear z motor: z_stepper_rear
      12864 rear: mini12864_case_rear
      wago corner: wago_221-415
      three hole cable bridge: .*cable_bridge_3hole
      power supply stabilizer: psu_stab
    absent: [rabbit, sailing boat, wine glass, dragon, toothbrush, phone stand]
