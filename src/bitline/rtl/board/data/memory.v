// The board's one memory, which holds the host's RAM and the core's `global`. It has a bank for
// each lane, so an access may start at any byte. Data comes two cycles after its address.
module board_memory #(parameter LANES = 8, SIZE_BYTES = 1024, ADDRESS_BITS = 10) (
    input clk,
    input [ADDRESS_BITS-1:0] address,
    input [LANES-1:0] write_mask,
    input [8*LANES-1:0] write_data,
    output [8*LANES-1:0] read_data
);
    localparam BANK_BITS = $clog2(LANES), DEPTH = (SIZE_BYTES + LANES - 1) / LANES;

    reg [ADDRESS_BITS-BANK_BITS-1:0] row;
    reg [BANK_BITS-1:0] first_bank, first_bank_read;
    reg [LANES-1:0] mask;
    reg [8*LANES-1:0] data;
    always @(posedge clk) begin
        {row, first_bank} <= address;
        first_bank_read <= first_bank;
        mask <= write_mask;
        data <= write_data;
    end

    wire [ADDRESS_BITS-BANK_BITS-1:0] next_row = row + 1;
    wire [BANK_BITS-1:0] lane_of_bank0 = -first_bank;
    wire [LANES-1:0] bank_writes = {mask, mask} >> lane_of_bank0;
    wire [8*LANES-1:0] to_banks = {data, data} >> {lane_of_bank0, 3'b0};
    reg [8*LANES-1:0] from_banks;
    assign read_data = {from_banks, from_banks} >> {first_bank_read, 3'b0};

`ifdef BOARD_PRELOAD
    // A simulation may start with these bytes in place, and so save the time that SPI would take.
    import "DPI-C" function int preloaded_size();
    import "DPI-C" function byte preloaded_byte(input int at);
`endif

    genvar bank;
    generate
        for (bank = 0; bank < LANES; bank = bank + 1) begin : banks
            reg [7:0] bytes [0:DEPTH-1];
            wire [ADDRESS_BITS-BANK_BITS-1:0] bank_row = bank < first_bank ? next_row : row;
            always @(posedge clk)
                if (bank_writes[bank]) bytes[bank_row] <= to_banks[8*bank +: 8];
                else from_banks[8*bank +: 8] <= bytes[bank_row];
`ifdef BOARD_PRELOAD
            initial
                for (int at = bank; at < preloaded_size(); at += LANES)
                    bytes[at / LANES] = preloaded_byte(at);
`endif
        end
    endgenerate
endmodule
