// What stands for SRAM during synthesis. Its area and its power are left out of the figures.

// A flip-flop at each pin, so that the paths to and from a black box are timed.
module bitline_black_box #(parameter INPUTS = 1, OUTPUTS = 1) (
  input clk,
  input [INPUTS-1:0] inputs,
  output reg [OUTPUTS-1:0] outputs
);
  (* keep *) reg [INPUTS-1:0] held;

  always @(posedge clk) begin
    held <= inputs;
    outputs <= {outputs, held[0]};
  end
endmodule

module bitline_sram #(parameter BITS = 8, DEPTH = 2, ADDRESS_BITS = 1) (
  input clk,
  input [ADDRESS_BITS-1:0] address,
  input write,
  input [BITS-1:0] write_data,
  output [BITS-1:0] read_data
);
  bitline_black_box #(ADDRESS_BITS + 1 + BITS, BITS) black_box (
    .clk(clk), .inputs({address, write, write_data}), .outputs(read_data)
  );
endmodule

module bitline_register_file #(parameter BITS = 8, DEPTH = 2, ADDRESS_BITS = 1) (
  input clk,
  input [ADDRESS_BITS-1:0] write_address,
  input write,
  input [BITS-1:0] write_data,
  input [ADDRESS_BITS-1:0] address0,
  output [BITS-1:0] read_data0,
  input [ADDRESS_BITS-1:0] address1,
  output [BITS-1:0] read_data1
);
  bitline_black_box #(3 * ADDRESS_BITS + 1 + BITS, 2 * BITS) black_box (
    .clk(clk), .inputs({write_address, address0, address1, write, write_data}),
    .outputs({read_data0, read_data1})
  );
endmodule
