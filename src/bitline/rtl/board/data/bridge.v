// Passes the host's reads and writes to the core's bus.
// It can repeat a write over many words, since arrays of cells are mostly empty.
module board_bridge (
    input clk, rst,
    input valid,
    input [30:0] address,
    input [31:0] data,
    input [3:0] mask,  // 0 for a read
    output ready,
    input set_next_write,  // `data` has the bytes that it skips, and the times that it repeats
    output bus_write,
    input bus_ready,
    output reg [31:0] bus_address, bus_data,
    output reg [3:0] bus_mask
);
    reg is_open;
    reg [3:0] skipped;
    reg [27:0] repeats;

    assign bus_write = is_open && bus_mask != 0;
    assign ready = is_open && bus_ready && repeats == 0;

    always @(posedge clk)
        if (rst) begin
            {is_open, skipped, repeats} <= 0;
        end else if (set_next_write) begin
            {skipped, repeats} <= data;
        end else if (ready) begin
            {is_open, skipped} <= 0;
        end else if (is_open && bus_ready) begin
            repeats <= repeats - 1;
            bus_address <= bus_address + 4;
        end else if (valid && !is_open) begin
            is_open <= 1;
            {bus_address, bus_data, bus_mask} <= {1'b0, address, data, mask & ~skipped};
        end
endmodule
