site_name: Bitline
site_description: A compiler and virtual chip for compute-in-memory and NPU hardware
site_dir: build/site
use_directory_urls: false # so that the pages also open as files

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from the network

extra_css:
  - site.css

plugins:
  - search

# A page that is left out of `nav`, or a link to no page or heading, fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Tutorials:
      - From PyTorch to a report: tutorial.md
      - A convolution, step by step: convolution.md
      - Choosing an ADC and an array: choosing.md
  - "Guides: models":
      - The library of models: models.md
      - PyTorch, Keras and others: frameworks.md
      - TFLite: tflite.md
      - Always-on models: always-on.md
      - Encoders: encoders.md
      - Language models: language-models.md
      - Generating text: generation.md
  - "Guides: tuning":
      - Quantization: quantization.md
      - Weights of 2 to 8 bits: weight-bits.md
      - Schedules: schedules.md
      - Scores: scores.md
      - Analog errors: analog.md
      - Winning back accuracy: strategies.md
      - Training: training.md
      - The report and traces: report.md
      - The debugger: debugger.md
      - Editors: studio.md
  - "Guides: deploying":
      - The runtime: runtime.md
      - The development board: board.md
      - Export to TOSA: tosa.md
      - Export to pimsim-nn: pimsim.md
  - "Guides: operators":
      - Kernels: kernels.md
      - Operators in C++: cpp.md
      - The tiling debugger: tiling.md
      - TVM: tvm.md
  - "Guides: chip design":
      - Energy and area: energy.md
      - Sweeps: sweeps.md
      - CIM macros: macros.md
      - Cells and technologies: cells.md
      - The Verilog core: rtl.md
      - Synthesis: synthesis.md
      - Mappers and device models of your own: extending.md
  - Reference:
      - Commands, Python and data: commands.md
      - Chips: chips.md
      - ONNX operators: operators.md
      - Timing and energy: timing.md
      - Instruction set: isa.md
      - Limits of control: control.md
      - Figures: figures.md
      - The check against silicon: silicon.md
      - Limits that change a result: caveats.md
      - Limits on size: limits.md
      - Wall times: wall-times.md
      - Glossary: glossary.md
  - Design:
      - Architecture: architecture.md
