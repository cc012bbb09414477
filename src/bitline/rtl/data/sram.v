// The memories of a core. A chip takes these from its process's SRAM compiler, and an FPGA infers
// its block RAM from them. Data comes one cycle after its address.

module bitline_sram #(parameter BITS = 8, DEPTH = 2, ADDRESS_BITS = 1) (
  input clk,
  input [ADDRESS_BITS-1:0] address,
  input write,
  input [BITS-1:0] write_data,
  output reg [BITS-1:0] read_data
);
  reg [BITS-1:0] words [0:DEPTH-1];

  always @(posedge clk)
    if (write) words[address] <= write_data;
    else read_data <= words[address];
endmodule

// The accumulators: one port writes while two read. Nothing reads a word as it is written.
module bitline_register_file #(parameter BITS = 8, DEPTH = 2, ADDRESS_BITS = 1) (
  input clk,
  input [ADDRESS_BITS-1:0] write_address,
  input write,
  input [BITS-1:0] write_data,
  input [ADDRESS_BITS-1:0] address0,
  output reg [BITS-1:0] read_data0,
  input [ADDRESS_BITS-1:0] address1,
  output reg [BITS-1:0] read_data1
);
  (* no_rw_check *) reg [BITS-1:0] words [0:DEPTH-1];

  always @(posedge clk) begin
    if (write) words[write_address] <= write_data;
    read_data0 <= words[address0];
    read_data1 <= words[address1];
  end
endmodule
