// A digital compute-in-memory array. In each step, some bits of every row's input multiply the
// weights of that row, and each column adds up its products. The inputs' top bits go first.
//
// It has the handshake and the cycles of the macro that `bitline macro build` writes. That one
// spells out each adder tree, and would take a simulator hours to build for a core full of them.

module bitline_digital_array #(
  parameter ROWS = 2, ROW_BITS = 1, DATA_BITS = 8,
  parameter WEIGHTS = 1, WEIGHT_BITS = 8, WEIGHT_PITCH = 8,  // the pitch is in bits of a row
  parameter INPUT_BITS = 1, READ_CYCLES = 1, WRITE_CYCLES = 1
) (
  input clk,
  input reset,
  input write,
  input [ROW_BITS-1:0] write_row,
  input [DATA_BITS-1:0] write_data,
  input compute,
  input x_signed,
  input [8*ROWS-1:0] x,  // the input of row r is x[8 * r +: 8]
  output ready,  // the write or the product ends at the next rising edge
  output reg [32*WEIGHTS-1:0] y
);
  localparam STEPS = (8 + INPUT_BITS - 1) / INPUT_BITS;
  localparam CYCLE_BITS = $clog2((READ_CYCLES > WRITE_CYCLES ? READ_CYCLES : WRITE_CYCLES) + 1);
  localparam SUM_BITS = WEIGHT_BITS + INPUT_BITS + 1 + ROW_BITS;

  reg [CYCLE_BITS-1:0] cycle;
  reg [2:0] step;  // counts down
  wire reading = compute && !write;
  wire written = write && cycle == WRITE_CYCLES - 1;
  wire adds = reading && cycle == READ_CYCLES - 1;
  wire is_first = step == STEPS - 1;
  assign ready = written || (adds && step == 0);

  always @(posedge clk) begin
    cycle <= reset || written || adds || !(write || compute) ? 1'b0 : cycle + 1'b1;
    if (reset || !reading || ready) step <= STEPS - 1;
    else if (adds) step <= step - 1'b1;
  end

  (* mem2reg *) reg [DATA_BITS-1:0] cells [0:ROWS-1];
  always @(posedge clk) if (written) cells[write_row] <= write_data;

  (* mem2reg *) reg signed [SUM_BITS-1:0] sums [0:WEIGHTS-1];
  reg [15:0] extended;
  reg signed [INPUT_BITS:0] digit;  // only the first step's can be negative
  reg signed [31:0] earlier;
  integer row, n;

  always @(posedge clk) if (adds) begin
    for (n = 0; n < WEIGHTS; n = n + 1) sums[n] = 0;
    for (row = 0; row < ROWS; row = row + 1) begin
      extended = {{8{x_signed && x[8 * row + 7]}}, x[8 * row +: 8]};
      digit = {is_first && extended[15], extended[step * INPUT_BITS +: INPUT_BITS]};
      for (n = 0; n < WEIGHTS; n = n + 1)
        sums[n] = sums[n] + digit * $signed(cells[row][n * WEIGHT_PITCH +: WEIGHT_BITS]);
    end
    for (n = 0; n < WEIGHTS; n = n + 1) begin
      earlier = is_first ? 32'd0 : y[32 * n +: 32] << INPUT_BITS;
      y[32 * n +: 32] <= earlier + sums[n];
    end
  end
endmodule
